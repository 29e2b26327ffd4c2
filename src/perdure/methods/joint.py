"""`method=joint`: all tasks at once, in shuffled batches. The upper bound for one model."""

import logging
from dataclasses import dataclass, replace

from perdure.methods.base import Method
from perdure.methods.rehearsal import Rehearsal, ReplaySettings

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Joint(Method):
    """It gets the epochs or the steps of the whole sequence, and fills only the last row of the matrix."""

    def stage(self, next_task: int, tasks: int) -> range:
        return range(tasks)

    def rehearsal(self, settings: ReplaySettings) -> Rehearsal:
        if settings.size:
            log.warning("replay.size has no effect with method=joint, which trains on every row anyway.")
        return Rehearsal(replace(settings, size=0))
