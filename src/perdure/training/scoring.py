"""Scoring a network on a split. Training and `perdure evaluate` share it, and so agree."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from perdure.errors import RunError
from perdure.fisher.signals import evaluation_mode
from perdure.models.network import Network
from perdure.tasks.batches import scoring_batches
from perdure.tasks.rows import Batch
from perdure.tasks.sequence import TaskView
from perdure.training import ranks
from perdure.training.hardware import Hardware


@dataclass
class Scorer:
    """Every rank must call `loss` and `score`."""

    network: Network
    hardware: Hardware
    batch_size: int

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def outputs(self, view: TaskView, batch: Batch) -> Tensor:
        with self.hardware.autocast(self.device):
            return view.outputs(self.network, batch.inputs)

    def loss(self, view: TaskView, split: str) -> float:
        return self._means(view, split, scored=False)[0]

    def score(self, view: TaskView, split: str) -> float:
        """Refuses outputs that are not numbers, whose argmax would pass for a prediction."""
        loss, score = self._means(view, split, scored=True)
        if not math.isfinite(loss):
            raise RunError(
                f"The model's outputs on the {split} rows of '{view.task.name}' are not finite, so it has no "
                "score. Training has diverged: lower optimizer.lr, and keep the guard on."
            )
        return score

    @torch.no_grad()
    def probe(self, view: TaskView) -> Tensor:
        """The outputs on one fixed validation batch."""
        batch = next(scoring_batches(view, "validation", self.batch_size, 0, 1))
        with evaluation_mode(self.network):
            return self.outputs(view, batch.to(self.device))

    @torch.no_grad()
    def _means(self, view: TaskView, split: str, scored: bool) -> tuple[float, float]:
        objective, sums = view.task.objective, [0.0] * 4
        with evaluation_mode(self.network):
            for batch in scoring_batches(view, split, self.batch_size, ranks.rank(), ranks.count()):
                batch = batch.to(self.device)
                outputs = self.outputs(view, batch)
                loss = objective.losses(outputs, batch.targets).double().sum(), objective.terms(batch.targets)
                with self.hardware.autocast(self.device):
                    score = objective.score(self.network, batch, outputs) if scored else (0, 1)
                sums = [total + float(value) for total, value in zip(sums, (*loss, *score), strict=True)]
        sums = ranks.total(sums)
        return sums[0] / sums[1], sums[2] / sums[3]
