"""Continual-learning methods, each a Lightning callback in its own file."""
