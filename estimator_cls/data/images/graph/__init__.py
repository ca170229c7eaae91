"""Image decoding in plain graph ops, so that it runs unchanged in TensorFlow Serving."""
