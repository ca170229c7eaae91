"""The search for the most accurate model within a budget of size or latency."""
