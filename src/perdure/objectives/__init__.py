"""The `objective` config group: the losses that a run can train by, one file for each."""
