"""Weights & Biases, fed from a run's folder by a process of its own."""
