"""The `head` config group, and the heads of one model."""
