"""The step in plain PyTorch, the context that a method sees, optimisers and schedules."""
