"""From a run's settings to its tasks and its network."""
