"""`head=ncm`, `lda` and `ranpac`: linear classifiers that are solved from `ClassSums`, with no training."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from perdure.heads.base import Head
from perdure.heads.sums import ClassSums
from perdure.system.errors import InputError, check_range

# Cosines and one-hot regressions lie within ±1, where a softmax is nearly flat. This changes no prediction.
SHARPNESS = 16.0
# Relative to the mean eigenvalue of the Gram matrix.
RIDGES = tuple(10 ** (exponent / 2) for exponent in range(2, -11, -1))
_USUAL_RIDGE = RIDGES[4]  # 0.1


@dataclass
class ClosedFormHead(Head, ABC):
    """What it builds is the temporary linear layer that gives the loss while a backbone trains."""

    needs_outer: ClassVar[bool] = True
    #: One row in so many is summed apart, as a second part, to choose a setting by.
    holds_out: ClassVar[int | None] = None

    align: bool = False
    drift: bool = True

    def __post_init__(self) -> None:
        if self.align:
            raise InputError(
                "head.align=true retrains a trained head on the stored class statistics, and this head is solved from "
                "them already. Use it with head=linear or head=cosine."
            )

    def build(self, width: int, outputs: int, bias: bool) -> nn.Module:
        return nn.Linear(width, outputs)

    def projection(self, width: int) -> Tensor | None:
        """[width, more]: a matrix P, if the head reads ReLU(features · P) in place of the features."""
        return None

    @abstractmethod
    def solve(self, sums: ClassSums) -> tuple[Tensor, Tensor]:
        """The weight [classes, width] and the bias [classes]."""


@dataclass
class NearestMean(ClosedFormHead):
    """The class mean of highest cosine. A row's own length changes no ranking, so the head is linear."""

    needs_outer: ClassVar[bool] = False

    def solve(self, sums: ClassSums) -> tuple[Tensor, Tensor]:
        means = sums.means()
        usual_length = means[sums.counts() > 0].norm(dim=1).mean().clamp_min(1e-30)
        return F.normalize(means, dim=1) * SHARPNESS / usual_length, means.new_zeros(len(means))


@dataclass
class LinearDiscriminant(ClosedFormHead):
    """Gaussians with one covariance Σ: w = Σ⁻¹μ and b = −½·μᵀΣ⁻¹μ + log(the class's share of the rows)."""

    shrinkage: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("head.shrinkage", self.shrinkage, above=0, at_most=1)

    def solve(self, sums: ClassSums) -> tuple[Tensor, Tensor]:
        means, counts = sums.means(), sums.counts()
        weight = torch.linalg.solve(sums.covariance(self.shrinkage), means.T).T
        return weight, (counts / counts.sum()).log() - (weight * means).sum(1) / 2


@dataclass
class RanPAC(ClosedFormHead):
    """Ridge regression of one-hot labels on ReLU(features · a Gaussian matrix) (McDonnell et al. 2023)."""

    holds_out: ClassVar[int | None] = 5

    width: int = 2048
    ridge: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("head.width", self.width, at_least=1)
        check_range("head.ridge", self.ridge, above=0)

    def projection(self, width: int) -> Tensor:
        # Runs do not store it. NumPy promises that its legacy generator will always give these numbers.
        return torch.from_numpy(np.random.RandomState(0).standard_normal((width, self.width)).astype(np.float32))

    def solve(self, sums: ClassSums) -> tuple[Tensor, Tensor]:
        assert sums.outer is not None
        grams, targets = sums.outer[:, :-1, :-1], sums.by_class[..., :-1].mT
        gram = grams.sum(0)
        if self.ridge is not None:
            ridge = self.ridge
        elif (sums.by_class[..., -1].sum(1) > 0).all():
            ridge = best_ridge(grams, targets, _mean_eigenvalue(gram))
        else:  # too few rows to hold any out
            ridge = _USUAL_RIDGE * _mean_eigenvalue(gram)
        weight = _ridge_solution(gram, targets.sum(0), ridge).T
        return SHARPNESS * weight, weight.new_zeros(len(weight))


def best_ridge(grams: Tensor, targets: Tensor, unit: float) -> float:
    """The λ among `unit` × `RIDGES` whose fit to the first part has the least squared error on the second.

    With G = HᵀH and C = HᵀY of the held-out rows, ‖HW − Y‖² = tr(WᵀGW) − 2·tr(WᵀC) + a constant, so sums suffice.
    Each λ costs a factorisation, so the search starts at the usual one and goes on only while the error falls.
    """

    @cache
    def error(place: int) -> float:
        weight = _ridge_solution(grams[0], targets[0], RIDGES[place] * unit)
        return float((weight * (grams[1] @ weight - 2 * targets[1])).sum())

    best = RIDGES.index(_USUAL_RIDGE)
    for step in (-1, 1):
        while 0 <= best + step < len(RIDGES) and error(best + step) < error(best):
            best += step
    return RIDGES[best] * unit


def _mean_eigenvalue(gram: Tensor) -> float:
    return max(float(gram.diagonal().mean()), 1e-30)


def _ridge_solution(gram: Tensor, targets: Tensor, ridge: float) -> Tensor:
    # In place, and in LAPACK's layout: the copies that torch would otherwise make add half to the time.
    factor, failed = _regularised(gram, ridge).mT, gram.new_zeros((), dtype=torch.int32)
    torch.linalg.cholesky_ex(factor, out=(factor, failed))
    if failed:  # rounding can leave a tiny λ's matrix just short of positive definite
        return torch.linalg.solve(_regularised(gram, ridge), targets)
    halfway = torch.linalg.solve_triangular(factor, targets, upper=False)
    return torch.linalg.solve_triangular(factor.mT, halfway, upper=True)


def _regularised(gram: Tensor, ridge: float) -> Tensor:
    regularised = gram.clone()
    regularised.diagonal().add_(ridge)
    return regularised
