"""What turns a classifier's logits into probabilities and marks unfamiliar rows, and the evidence for both."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from perdure.heads.familiarity import Familiarity, ScoreCounts, as_features, direction_and_size
from perdure.heads.sums import ClassSums
from perdure.heads.temperature import ErrorCounts

ALL_TASKS = ""  # in place of a task's name, for a classifier that serves them all
_WIDEST_COVARIANCE = 1024  # features; that of more would outweigh an adapter's checkpoint many times
_NO_LABEL = "(no label)"  # the class of the rows that have none, where a row may have several


@dataclass(frozen=True)
class Calibration:
    """All that `predict` needs. The default leaves the logits as they are, and marks no row."""

    temperature: float = 1.0
    familiarity: Familiarity | None = None
    threshold: float = -math.inf  # a row whose familiarity is lower is unfamiliar

    def state_dict(self) -> dict[str, Any]:
        if self.familiarity is None:
            return {"temperature": self.temperature}
        return vars(self) | {"familiarity": self.familiarity.state_dict()}

    @classmethod
    def from_state_dict(cls, stored: Mapping[str, Any]) -> Self:
        if "familiarity" not in stored:
            return cls(stored["temperature"])
        return cls(stored["temperature"], Familiarity(**stored["familiarity"]), stored["threshold"])


@dataclass
class Evidence:
    """What the tasks so far have shown of one classifier. It holds no rows, and grows only with the classes."""

    sums: ClassSums  # of the `direction_and_size` of a sample of the training rows
    #: False if an earlier task's rows were gone before they could be summed, so that they would seem unfamiliar.
    has_every_class: bool = True
    errors: ErrorCounts = field(default_factory=ErrorCounts)
    scores: ScoreCounts = field(default_factory=ScoreCounts)
    temperature: float = 1.0

    @classmethod
    def empty(cls, width: int) -> Self:
        return cls(ClassSums.empty(width + 1, 1, width <= _WIDEST_COVARIANCE, torch.device("cpu")))

    @property
    def width(self) -> int:
        """Of the backbone's features."""
        return self.sums.width - 1

    def sums_of(self, features: Tensor, targets: Tensor, labels: Sequence[str]) -> ClassSums:
        """Of other rows, to add to its own. A row with several labels counts in each of their classes."""
        sums, rows = Evidence.empty(self.width).sums, torch.arange(len(targets))
        if targets.dim() == 2:
            rows, targets = torch.cat([targets > 0, (targets <= 0).all(1, keepdim=True)], dim=1).nonzero(as_tuple=True)
            labels = [*labels, _NO_LABEL]
        sums.add(direction_and_size(features[rows]), sums.rows_of(labels)[targets], torch.zeros_like(rows))
        return sums

    def class_means(self, labels: Sequence[str] | None = None) -> tuple[Tensor, Tensor]:
        """As the backbone's features, [labels, width], and whether each class has had rows. By default, of all."""
        sums = ClassSums(self.sums.labels, self.sums.by_class, None)  # as `rows_of` adds those that it lacks
        rows = sums.rows_of(sums.labels if labels is None else labels)
        return as_features(sums.means()[rows]).float(), sums.counts()[rows] > 0

    def covariance(self, shrinkage: float) -> Tensor:
        """[width, width]: of the backbone's features round their class's mean, if all rows were of the usual size."""
        counts, means = self.sums.counts(), self.sums.means()
        squared_length = self.width * (2 * counts @ means[:, -1] / counts.sum()).exp()
        if self.sums.outer is not None:
            return squared_length * self.sums.of_first(self.width).covariance(shrinkage)
        spread = 1 - counts @ means[:, :-1].square().sum(1) / counts.sum()  # as each direction has the length 1
        return squared_length * spread.clamp_min(1e-6) / self.width * torch.eye(self.width, dtype=torch.float64)

    def calibration(self) -> Calibration:
        threshold = self.scores.threshold()
        if threshold is None or not self.has_every_class:
            return Calibration(self.temperature)
        return Calibration(self.temperature, Familiarity.of(self.sums), threshold)

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {name: dict(vars(getattr(self, name))) for name in ("sums", "errors", "scores")}

    @classmethod
    def from_state_dict(cls, stored: Mapping[str, Any]) -> Self:
        parts = {"sums": ClassSums, "errors": ErrorCounts, "scores": ScoreCounts}
        return cls(**{**stored, **{name: part(**stored[name]) for name, part in parts.items()}})
