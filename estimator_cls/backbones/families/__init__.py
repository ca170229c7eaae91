"""One family of networks a file.

These files are read before TensorFlow starts, so they import Keras only inside their methods.
"""
