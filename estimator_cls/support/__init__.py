"""What any program needs: atomic writes, the cache, the terminal and text."""
