"""A model's answers for images that need no labels."""
