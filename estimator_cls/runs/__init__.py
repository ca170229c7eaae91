"""What a run stores, where it stores it, and what `--model` means. It imports no TensorFlow."""
