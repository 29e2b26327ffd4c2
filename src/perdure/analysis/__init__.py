"""Comparing runs, from their files. No torch."""
