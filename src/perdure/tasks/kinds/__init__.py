"""The kinds of task: how their rows are encoded, scored and predicted."""
