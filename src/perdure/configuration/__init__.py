"""Hydra: from overrides on a command line to the resolved settings of a run. Nothing here imports torch."""
