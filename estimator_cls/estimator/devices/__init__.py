"""Starting TensorFlow on the right GPUs or CPU kernels."""
