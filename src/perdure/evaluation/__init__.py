"""Scoring a network on a task's rows, and on probes."""
