"""From a sweep's overrides to the checked settings of its jobs."""
