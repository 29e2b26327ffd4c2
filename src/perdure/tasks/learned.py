"""What a run knows of the tasks that it inherits, whether or not their rows still exist."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from perdure.heads.regrouping import RETIRED
from perdure.models.network import DataShape
from perdure.system.errors import InputError
from perdure.tasks.sequence import Task
from perdure.tasks.task_data import TaskData


@dataclass
class LearnedTasks:
    """The `learned` section of a run's settings, which `init_from` writes. It is empty for any other run."""

    #: In their order, and without rows.
    tasks: list[Task] = field(default_factory=list)
    #: The labels of each head.
    heads: dict[str, list[str]] = field(default_factory=dict)
    shape: DataShape | None = None
    #: By task, the hash by which its rows are recognised.
    fingerprints: dict[str, str] = field(default_factory=dict)
    #: The hashes of the whole data sets that the tasks were cut from.
    sources: list[str] = field(default_factory=list)
    #: The tasks whose held-out rows have been learned too, so that scores on them would be too high.
    unscorable: list[str] = field(default_factory=list)
    #: The adapted layers that PEFT would refuse or ignore.
    beyond_peft: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, section: Mapping[str, Any] | None) -> Self:
        if not section:
            return cls()
        try:
            built = {"tasks": list(map(Task.described, section["tasks"])), "shape": DataShape(**section["shape"])}
            return cls(**{**section, **built})
        except (KeyError, TypeError) as error:
            raise InputError(f"The record of the learned tasks is damaged, or has an unknown kind: {error}.") from None

    @property
    def labels(self) -> list[str]:
        """Those that can still be predicted."""
        return list(dict.fromkeys(label for task in self.tasks for label in task.labels if label != RETIRED))

    def without_rows(self, data: Sequence[TaskData]) -> list[Task]:
        """Those that `data` has no rows for. They are served, and not scored."""
        names = {task.name for task in data}
        return [task for task in self.tasks if task.name not in names]

    def names_with(self, data: Sequence[TaskData]) -> list[str]:
        """All tasks of a run that has read `data`, in order."""
        return list(dict.fromkeys([*(task.name for task in self.tasks), *(task.name for task in data)]))
