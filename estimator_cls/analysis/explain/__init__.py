"""Where in an image a model found its answer."""
