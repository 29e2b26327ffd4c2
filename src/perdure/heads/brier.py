"""Comparing classifiers row by row, with less noise than their accuracy has."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

WORST = 2.0  # the Brier score of a row that is given a wrong class with certainty
_SCALES = [2 ** (exponent / 2) for exponent in range(-4, 13)]  # of the logits, over their standard deviation


def brier_scores(by_task: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Each row's ‖softmax(logits / T) − its one-hot label‖², at the one temperature T that is best for all rows.

    `by_task` has logits [rows, classes] and the right columns [rows]. A closed-form head's logits have an arbitrary
    scale, so without T the more cautious of two heads could win, and not the more accurate.
    """
    known = [logits[:, logits[0].isfinite()] for logits, _ in by_task]
    spread = torch.cat([(own - own.mean(1, keepdim=True)).flatten() for own in known]).square().mean().sqrt()

    def at(scale: float) -> list[Tensor]:
        shares = [((logits * scale / spread.clamp_min(1e-30)).softmax(1), right) for logits, right in by_task]
        return [own.square().sum(1) - 2 * own.gather(1, right[:, None])[:, 0] + 1 for own, right in shares]

    return min(map(at, _SCALES), key=lambda scores: float(torch.cat(scores).sum()))


def is_clear_gain(gains: Tensor) -> bool:
    """Whether the sum of some rows' gains exceeds its standard error, if one more row might change entirely."""
    return float(gains.sum()) > math.sqrt(float(gains.square().sum()) + WORST**2)
