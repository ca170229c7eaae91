"""The one way to run a model, whether it is a SavedModel, a TFLite or ONNX file or a checkpoint."""
