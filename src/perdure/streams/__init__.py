"""The `stream` config group: batch sources, which say which rows each step gets."""
