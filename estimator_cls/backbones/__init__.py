"""Networks: what is known of each, where its weights come from, and its chain of blocks."""
