"""The `adapter` config group: which weights of the model train."""
