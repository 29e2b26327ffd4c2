"""Several labels for a row: each output answers by itself whether the row has its label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from perdure.data.rows import Encoded
from perdure.tasks.kinds.base import Answer, Prediction, ScoredBatch, TaskKind

UNKNOWN = -1.0  # the target of an output whose label is another task's, of which this task's rows say nothing
_NO_LABELS = 1e-300  # added to both terms of F1, which is then 1 if no row has or gets a label, and is lost otherwise


@dataclass
class MultiLabel(TaskKind):
    """Binary cross-entropy on logits [examples, labels], summed over the labels. Targets are 0, 1 or `UNKNOWN`."""

    name: ClassVar[str] = "multilabel"
    metric: ClassVar[str] = "micro_f1"
    has_labels: ClassVar[bool] = True

    def first_biases(self, rows: Encoded, labels: Sequence[str]) -> dict[str, float]:
        """Each label's log-odds, or the backbone would spend its first steps on how rare it is (Lin et al. 2017)."""
        shares = (rows.targets.sum(0) + 1) / (len(rows) + 2)
        return dict(zip(labels, shares.logit().tolist(), strict=True))

    def targets_at(self, targets: Tensor, columns: Tensor, outputs: int) -> Tensor:
        if targets.dim() == 1:  # rows that are to be predicted have none
            return targets
        placed = targets.new_full((len(targets), outputs), UNKNOWN)
        return placed.scatter_reduce(1, columns.expand_as(targets), targets, "amax")  # two labels may be merged

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        each = F.binary_cross_entropy_with_logits(outputs, targets.clamp_min(0).to(outputs), reduction="none")
        return each.masked_fill(targets == UNKNOWN, 0).sum(-1)

    def sample(self, outputs: Tensor, targets: Tensor) -> Tensor:
        drawn = torch.rand_like(outputs) < outputs.sigmoid()
        return drawn.to(targets).masked_fill(targets == UNKNOWN, UNKNOWN)

    def divergence(self, outputs: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        """T²·Σ KL(Bernoulli(σ(teacher/T)) ‖ Bernoulli(σ(outputs/T))) over the labels that the teacher has."""
        ours, theirs = outputs[:, : teacher.shape[1]] / temperature, teacher / temperature
        yes = theirs.sigmoid() * (F.logsigmoid(theirs) - F.logsigmoid(ours))
        no = (-theirs).sigmoid() * (F.logsigmoid(-theirs) - F.logsigmoid(-ours))
        return temperature**2 * (yes + no).sum(-1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def score(self, scored: ScoredBatch) -> tuple[Tensor | float, Tensor | int]:
        """Micro-F1 is 2·right / (true + predicted), each counted over all rows and labels."""
        true, predicted = _true_and_predicted(scored)
        return 2 * (true & predicted).sum().double() + _NO_LABELS, (true.sum() + predicted.sum()).double() + _NO_LABELS

    def answer(self, scored: ScoredBatch) -> list[Answer]:
        """A row scores 1 if it gets exactly its labels."""
        true, predicted = (_names(scored, chosen) for chosen in _true_and_predicted(scored))
        return [Answer(right, given, float(right == given)) for right, given in zip(true, predicted, strict=True)]

    def predict(self, scored: ScoredBatch) -> list[Prediction]:
        rows = zip(_names(scored, scored.outputs > 0), self.probabilities(scored.outputs).tolist(), strict=True)
        return [
            {"prediction": names, "probabilities": dict(zip(scored.labels, row, strict=True))} for names, row in rows
        ]

    def chance_loss(self, outputs: int) -> float:
        return outputs * math.log(2)

    def chance_score(self, splits: Sequence[Encoded]) -> float | None:
        """Of giving every row the k commonest labels, for the best k."""
        targets = torch.cat([rows.targets for rows in splits]).double()
        right = targets.sum(0).sort(descending=True).values.cumsum(0)
        return float((2 * right / (targets.sum() + len(targets) * torch.arange(1, len(right) + 1))).max())


def _true_and_predicted(scored: ScoredBatch) -> tuple[Tensor, Tensor]:
    return scored.batch.targets == 1, (scored.outputs > 0) & (scored.batch.targets != UNKNOWN)


def _names(scored: ScoredBatch, chosen: Tensor) -> list[list[str]]:
    return [list(compress(scored.labels, row)) for row in chosen.tolist()]
