"""Choosing a task's adapter for each row, where the model is not told the task."""
