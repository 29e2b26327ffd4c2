"""Building a run's components, and the loop over its tasks."""
