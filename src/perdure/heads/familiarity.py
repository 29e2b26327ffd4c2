"""How like some class a row is, from sums over the classes' features. It does not depend on the head."""

import math
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from perdure.heads.sums import ClassSums

# These three were chosen on CLINC150's validation rows: see results/in_service.md.
FALSE_ALARMS = 0.065  # the share of the known classes' held-out rows that the threshold marks
_SHRINKAGE = 0.4
_DISTANCE_WEIGHT = 0.5
_TAIL = 0.25  # a fall in the score over which familiar rows become e times as rare
_LOWEST, _BIN, _BINS = -4.0, 0.01, 1200


def direction_and_size(features: Tensor) -> Tensor:
    """[h / ‖h‖, log rms(h)] for each row h, in which a long row weighs no more than a short one."""
    size = features.square().mean(-1, keepdim=True).clamp_min(1e-12).log() / 2
    return torch.cat([F.normalize(features, dim=-1), size], dim=-1)


def as_features(points: Tensor) -> Tensor:
    """The reverse of `direction_and_size`."""
    return points[:, :-1] * points[:, -1:].exp() * math.sqrt(points.shape[1] - 1)


class Familiarity(nn.Module):
    """The highest, over the classes, of min(f, 1) − ½·log ‖z − μ‖², where z is a row's `direction_and_size`.

    μ is the class's mean, and f says how far z has come from the centre c of all class means towards it:
    f = (z − c)ᵀΣ⁻¹(μ − c) / (μ − c)ᵀΣ⁻¹(μ − c), with the covariance Σ that the classes share.
    Among many classes f tells most. The distance tells most among few, and of a row that is far from them all.
    """

    weight: Tensor
    bias: Tensor
    means: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, means: Tensor) -> None:
        super().__init__()
        for name, tensor in {"weight": weight, "bias": bias, "means": means}.items():
            self.register_buffer(name, tensor.float())

    @classmethod
    def of(cls, sums: ClassSums) -> Self:
        """From sums of `direction_and_size`. Without their second moments, Σ is the identity."""
        means = sums.means()[sums.counts() > 0]
        centre = means.mean(0)
        weight = offsets = means - centre
        if sums.outer is not None:
            weight = torch.cholesky_solve(offsets.T, torch.linalg.cholesky(sums.covariance(_SHRINKAGE))).T
        weight = weight / (weight * offsets).sum(1, keepdim=True).clamp_min(1e-12)
        return cls(weight, -weight @ centre, means)

    def forward(self, features: Tensor) -> Tensor:
        """[rows, width] to [rows]."""
        with torch.autocast(features.device.type, enabled=False):
            points = direction_and_size(features.float())
            progress = F.linear(points, self.weight, self.bias).clamp_max(1)
            distances = torch.cdist(points.double(), self.means.double()).square().clamp_min(1e-6)
            return (progress - _DISTANCE_WEIGHT * distances.log().float()).amax(1)


@dataclass
class ScoreCounts:
    """A histogram of the `Familiarity` of held-out rows, which can be added up over tasks whose rows are gone."""

    counts: Tensor = field(default_factory=lambda: torch.zeros(_BINS, dtype=torch.float64))

    @classmethod
    def of(cls, scores: Tensor) -> Self:
        bins = ((scores - _LOWEST) / _BIN).clamp(0, _BINS - 1).long()
        return cls(torch.bincount(bins, minlength=_BINS).double())

    def plus(self, other: "ScoreCounts") -> "ScoreCounts":
        return ScoreCounts(self.counts + other.counts)

    def at_most(self, rows: float) -> "ScoreCounts":
        """Scaled down to the weight of so many rows, so that newer ones count."""
        return ScoreCounts(self.counts * min(1.0, rows / max(float(self.counts.sum()), 1)))

    def threshold(self) -> float | None:
        """The score that a new row of a known class falls below with the probability `FALSE_ALARMS`.

        A new row is below the kth lowest of n with the probability k / (n + 1). With so few rows that k is under 1,
        the threshold lies below the lowest, in an exponential tail.
        """
        if not (rows := float(self.counts.sum())):
            return None
        rank = FALSE_ALARMS * (rows + 1)
        place = int(torch.searchsorted(self.counts.cumsum(0), max(rank, 1 - 1e-9)))
        return _LOWEST + _BIN * place + _TAIL * math.log(min(rank, 1))
