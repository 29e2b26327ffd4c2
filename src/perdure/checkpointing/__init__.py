"""Tensors by name, and the files in which a run's state is kept."""
