"""Checks that an export is fit to ship, and will answer the same on TensorFlow Serving."""
