"""Giving a job its folder and its processes."""
