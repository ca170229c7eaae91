"""The cache of what a network's frozen blocks give for each image."""
