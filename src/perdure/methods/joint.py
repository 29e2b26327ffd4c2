"""`method=joint`: all tasks at once, in shuffled batches. The upper bound for one model."""

from dataclasses import dataclass

from perdure.methods.base import Method
from perdure.methods.rehearsal import Rehearsal, ReplaySettings, without_buffer


@dataclass(eq=False)
class Joint(Method):
    """It gets the epochs or the steps of the whole sequence, and fills only the last row of the matrix."""

    def stage(self, next_task: int, tasks: int) -> range:
        return range(tasks)

    def rehearsal(self, settings: ReplaySettings) -> Rehearsal:
        return without_buffer(settings, "method=joint, which trains on every row anyway")
