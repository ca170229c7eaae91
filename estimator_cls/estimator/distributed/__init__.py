"""Training in several processes, and evaluating in another."""
