"""The priority and the class of each training row of a run, by which a replay buffer chooses those that it keeps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from perdure.system.seeding import numpy_stream
from perdure.tasks.pool import Pool
from perdure.tasks.sequence import TaskView


def row_priorities(pool: Pool, seed: int) -> np.ndarray:
    """For each row of the pool. A task's own do not depend on the other tasks."""
    streams = (numpy_stream(seed, "reservoir", view.task.name) for view in pool.views)
    return np.concatenate([stream.random(rows) for stream, rows in zip(streams, np.diff(pool.starts), strict=True)])


def row_classes(views: Sequence[TaskView]) -> np.ndarray:
    """A number for each row: one for each class or set of labels of each task, or for the task if it has no classes."""
    numbers: dict[Any, int] = {}
    found = []
    for view in views:
        rows = view.task.rows("train")
        labels = (getattr(rows, "references", None) or rows.targets.tolist()) if view.task.labels else [0] * len(rows)
        found += [numbers.setdefault((view.task.name, str(label)), len(numbers)) for label in labels]
    return np.array(found)
