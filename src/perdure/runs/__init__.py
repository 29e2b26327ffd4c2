"""The loop over a run's tasks, and `fit_task` for someone's own module."""
