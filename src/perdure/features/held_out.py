"""Rows that a classifier was not fitted to, or that stand in for such rows, from which it is calibrated."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from perdure.evaluation.scoring import Scorer
from perdure.features.passes import all_features, batches_of_sample
from perdure.heads.calibration import Evidence
from perdure.system.seeding import numpy_stream
from perdure.tasks.sequence import Task, TaskView

_ROWS_A_CLASS, _ROWS_A_TASK = 64, 256  # that are summed of a task's training rows: whichever makes more
_VALIDATION_ROWS = 1024  # for one classifier, over all its tasks
_SMALL_TASK = 1000  # rows; a larger one can always spare some for validation
_FOLDS = 5
_MOVED_ROWS = 512


@dataclass
class Sample:
    """Some of a task's rows, in main memory."""

    view: TaskView
    numbers: np.ndarray  # in their split
    features: Tensor
    targets: Tensor  # as the task numbers its classes

    def __len__(self) -> int:
        return len(self.targets)

    def is_finite(self) -> bool:
        return bool(self.features.square().sum(1).isfinite().all())

    def select(self, rows: Tensor) -> "Sample":
        return Sample(self.view, self.numbers[rows.numpy()], self.features[rows], self.targets[rows])

    def folds(self, evidence: Evidence) -> Iterator["Sample"]:
        """Fifths of it, to be left out in turn. None takes all that `evidence` has of a class."""
        order = torch.arange(len(self))
        if self.targets.dim() == 1:
            order = self.targets.argsort(stable=True)
            counts = evidence.sums.counts()[evidence.sums.rows_of(self.view.task.labels)]
            order = order[counts[self.targets[order]] > 1]
        if len(self) > 1:
            yield from (self.select(order[fold::_FOLDS]) for fold in range(min(_FOLDS, len(order))))


def rows_to_sum(task: Task) -> np.ndarray:
    """The numbers of some of its training rows, in order. Which ones depends on nothing but their labels."""
    targets = task.splits["train"].targets.numpy()
    order, most = numpy_stream(0, "calibration").permutation(len(targets)), _ROWS_A_CLASS * len(task.labels)
    if targets.ndim == 2:
        return np.sort(order[: max(most, _ROWS_A_TASK)])
    share = max(_ROWS_A_CLASS, _ROWS_A_TASK // len(task.labels))
    return np.sort(np.concatenate([order[targets[order] == label][:share] for label in np.unique(targets)]))


def sample_of(scorer: Scorer, view: TaskView, split: str, numbers: np.ndarray) -> Sample:
    """`numbers` are in order. Every rank must ask."""
    rows = view.task.splits[split]
    features = all_features(scorer, rows, batches_of_sample(scorer, rows, numbers))
    return Sample(view, numbers, features, rows.targets[numbers])


def validation_samples(scorer: Scorer, views: Sequence[TaskView]) -> list[Sample]:
    """The same share of each task's validation rows."""
    total, samples = sum(len(view.task.splits["validation"]) for view in views), []
    for view in views:
        order = numpy_stream(0, "calibration").permutation(len(view.task.splits["validation"]))
        numbers = np.sort(order[: math.ceil(len(order) * _VALIDATION_ROWS / total)])
        samples.append(sample_of(scorer, view, "validation", numbers))
    return samples


def moved_to_every_class(sample: Sample, evidence: Evidence) -> tuple[Tensor, Tensor]:
    """Stand-ins for rows that are gone: each class's mean, plus how a row of `sample` differs from its own class's.

    Returns their features, and their classes as the sample's view numbers them.
    """
    means, known = evidence.class_means(sample.view.labels)
    column = {label: at for at, label in enumerate(sample.view.labels) if known[at]}  # a merged label's is its last
    turns = torch.arange(max(_MOVED_ROWS, len(column)))
    classes = torch.tensor(list(column.values()))[turns % len(column)]
    rows = sample.select(torch.from_numpy(numpy_stream(0, "calibration").integers(len(sample), size=len(turns))))
    return means[classes] + rows.features - evidence.class_means(sample.view.task.labels)[0][rows.targets], classes


def validates_on_training_rows(task: Task) -> bool:
    """As a task does that has too few rows to spare any."""
    train, validation = task.splits["train"], task.splits["validation"]
    return len(train) <= _SMALL_TASK and set(validation.keys()) <= set(train.keys())
