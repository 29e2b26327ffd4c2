"""Encoded tasks in order, and the heads that each is trained and scored with under a scenario."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from perdure.errors import InputError
from perdure.models.network import Network
from perdure.tasks.benchmark import TaskData
from perdure.tasks.objectives import Classification, Objective
from perdure.tasks.rows import Encoded

SHARED_HEAD = "shared"


@dataclass
class Task:
    name: str
    labels: list[str]
    objective: Objective
    splits: dict[str, Encoded]  # train, validation and test
    fingerprint: str

    @classmethod
    def encode(cls, data: TaskData, network: Network) -> "Task":
        assert data.validation is not None, "Benchmark.split carves it"
        rows = {"train": data.train, "validation": data.validation, "test": data.test}
        splits = {split: part.encode(network) for split, part in rows.items()}
        return cls(data.name, data.labels, data.objective, splits, data.fingerprint)


@dataclass
class Batch:
    inputs: dict[str, Tensor]
    targets: Tensor
    #: How many rows count. 0 for the filler that keeps a rank in step when there are fewer rows than ranks.
    examples: int
    #: What its mean loss is multiplied by, so that unequal parts of a step average to the step's mean.
    weight: float = 1.0
    #: Which part of its step it is, counted over ranks and accumulated batches.
    part: int = 0

    def to(self, device: torch.device) -> "Batch":
        inputs = {key: value.to(device) for key, value in self.inputs.items()}
        return replace(self, inputs=inputs, targets=self.targets.to(device))


@dataclass
class TaskView:
    """A task seen through certain heads."""

    task: Task
    heads: tuple[str, ...]
    width: int  # of these heads together
    columns: Tensor | None  # for each of the task's classes, its column in the outputs

    def batch(self, split: str, indices: np.ndarray) -> Batch:
        rows = self.task.splits[split]
        targets = rows.targets[indices]
        return Batch(rows.inputs(indices), targets if self.columns is None else self.columns[targets], len(indices))

    def outputs(self, network: Network, inputs: Mapping[str, Tensor]) -> Tensor:
        outputs = network(inputs, self.heads)
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


def plan_heads(tasks: Sequence[TaskData], scenario: str) -> dict[str, list[str]]:
    """The label names of every head that the sequence will have."""
    if len({task.objective.higher_is_better for task in tasks}) > 1:
        raise InputError("Tasks scored by a loss and tasks scored by accuracy cannot share one sequence.")
    if scenario == "domain":
        return {SHARED_HEAD: list(dict.fromkeys(label for task in tasks for label in task.labels))}
    if scenario == "class":
        owners: dict[str, str] = {}
        for task in tasks:
            if not isinstance(task.objective, Classification):
                raise InputError(f"benchmark.scenario=class needs classes, and '{task.name}' has none.")
            for label in task.labels:
                if owners.setdefault(label, task.name) != task.name:
                    raise InputError(
                        f"benchmark.scenario=class needs new classes in each task, but '{owners[label]}' and "
                        f"'{task.name}' both have '{label}'. Rename it, or use scenario=domain or task."
                    )
    return {task.name: task.labels for task in tasks}


@dataclass
class TaskSequence:
    tasks: list[Task]
    head_labels: dict[str, list[str]]
    scenario: str
    train_logits: str

    def heads(self, begun: int) -> list[str]:
        """The heads that exist once `begun` tasks have begun."""
        return [SHARED_HEAD] if self.scenario == "domain" else [task.name for task in self.tasks[:begun]]

    def scoring_view(self, index: int, begun: int) -> TaskView | None:
        """How task `index` is scored once `begun` tasks have begun. None while it has no head."""
        if self.scenario != "domain" and index >= begun:
            return None
        return self._view(index, [self.tasks[index].name] if self.scenario == "task" else self.heads(begun))

    def training_view(self, index: int) -> TaskView:
        alone = self.scenario == "task" or (self.scenario == "class" and self.train_logits == "current")
        return self._view(index, [self.tasks[index].name] if alone else self.heads(index + 1))

    def _view(self, index: int, heads: list[str]) -> TaskView:
        task = self.tasks[index]
        labels = [label for head in heads for label in self.head_labels[head]]
        column = {label: position for position, label in enumerate(labels)}
        columns = None if labels == task.labels else torch.tensor([column[label] for label in task.labels])
        return TaskView(task, tuple(heads), len(labels), columns)
