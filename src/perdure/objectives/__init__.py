"""What a task asks of a model: its loss, its prompt and its metric."""
