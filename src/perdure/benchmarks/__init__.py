"""The `benchmark` config group: where a sequence of tasks comes from."""
