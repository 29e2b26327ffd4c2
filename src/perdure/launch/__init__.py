"""Giving a job its folder and its processes, and sharing work among a sweep's jobs."""
