"""The step in plain PyTorch, the context that a method sees, the guard, optimisers and schedules."""
