"""The kinds of file that a model is exported as."""
