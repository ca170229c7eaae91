"""A run's report: whether to trust the model, and what to fix."""
