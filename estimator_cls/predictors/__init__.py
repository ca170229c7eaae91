"""The one way to run a model, whether it is a SavedModel, a converted file or a checkpoint."""
