"""Converts a SavedModel to a file of any format, and measures the file against it."""
