"""Whether new photos have shifted from those that a model was tested on."""
