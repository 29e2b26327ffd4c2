"""A benchmark whose tasks need unequal capacity: `benchmark=needs`, with results/ on the PYTHONPATH."""

from dataclasses import dataclass, replace
from pathlib import Path

from perdure.benchmarks.digits import PermutedDigits
from perdure.tasks.task_data import TaskData

#: Each task's permutation of the digits, and how many of the ten it has.
TASKS = {"easy": ("perm1", 2), "hard": ("perm2", 10), "repeated": ("perm2", 10)}


@dataclass
class Needs(PermutedDigits):
    def task_names(self, data_dir: Path | None) -> list[str]:
        return list(TASKS)

    def read(self, name: str, data_dir: Path | None) -> TaskData:
        permutation, digits = TASKS[name]
        task = super().read(permutation, data_dir)
        train, test = (rows.select((rows.targets < digits).nonzero()[:, 0].numpy()) for rows in (task.train, task.test))
        return replace(task, name=name, train=train, test=test)
