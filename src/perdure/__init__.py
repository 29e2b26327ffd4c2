"""Train one model through a sequence of tasks and measure what it forgets."""

from perdure._api import load, merge, results, resume, run, sweep
from perdure.system.errors import InputError, Interrupted, RunError

__all__ = ["InputError", "Interrupted", "RunError", "load", "merge", "results", "resume", "run", "sweep"]
