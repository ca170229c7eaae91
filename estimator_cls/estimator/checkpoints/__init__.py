"""A model folder's checkpoints: their files, their training state, and restoring from them."""
