"""A model's scores on labelled images."""
