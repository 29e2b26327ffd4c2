"""Cutting an update to a rank, and what that loses."""

from typing import NamedTuple

import torch
from torch import Tensor

from perdure.lora.peft_format import Update

_EXACT_SIDE = 1024  # a full SVD's time grows with the cube of the side
_POWER_ITERATIONS = 4
_ROWS = 256


class Truncation(NamedTuple):
    """`lost` and `whole` are squared Frobenius norms. `lost` is None if nothing was truncated."""

    update: Update
    lost: float | None = None
    whole: float = 0.0


def inner(x: Update, y: Update) -> float:
    """The Frobenius product of two updates, from their factors."""
    return x.scale * y.scale * float(((x.b.double().T @ y.b.double()) * (x.a.double() @ y.a.double().T)).sum())


def cut_factors(update: Update, rank: int | None) -> Truncation:
    """The best approximation of that rank (Eckart and Young 1936), from QR of both factors and a small SVD."""
    if rank is None or rank >= len(update.a):
        return Truncation(update, None, max(0.0, inner(update, update)))
    a, b = update.a.double(), update.scale * update.b.double()
    (q_b, r_b), (q_a, r_a) = torch.linalg.qr(b), torch.linalg.qr(a.T)
    left, values, right = torch.linalg.svd(r_b @ r_a.T, full_matrices=False)
    values = torch.where(values > 1e-12 * b.norm() * a.norm(), values, 0)  # updates that cancel leave rounding
    kept = _balanced(q_b @ left[:, :rank], values[:rank], right[:rank] @ q_a.T)
    return Truncation(kept, float(values[rank:].square().sum()), float(values.square().sum()))


def cut_dense(delta: Tensor, rank: int) -> Truncation:
    """Truncate Δ [out, in] by an SVD, randomised if Δ is large (Halko et al. 2011). `lost` is exact either way."""
    if min(delta.shape) <= max(_EXACT_SIDE, 4 * rank):
        left, values, right = torch.linalg.svd(delta, full_matrices=False)
    else:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            left, values, right = torch.svd_lowrank(delta, 2 * rank + 16, _POWER_ITERATIONS)
        right = right.T
    kept = _balanced(left[:, :rank], values[:rank], right[:rank])
    lost = whole = 0.0
    for rows, b in zip(delta.split(_ROWS), kept.b.split(_ROWS), strict=True):
        lost += float((rows - b @ kept.a).square().sum(dtype=torch.float64))
        whole += float(rows.square().sum(dtype=torch.float64))
    return Truncation(kept, lost if rank < min(delta.shape) else None, whole)


def relative_error(cuts: list[Truncation]) -> float | None:
    """‖Δ − its truncation‖ / ‖Δ‖ over all of these modules together. None if none was truncated."""
    lost, whole = [cut.lost for cut in cuts if cut.lost is not None], sum(cut.whole for cut in cuts)
    return (sum(lost) / whole if whole else 0.0) ** 0.5 if lost else None


def _balanced(left: Tensor, values: Tensor, right: Tensor) -> Update:
    roots = values.sqrt()
    return Update((roots[:, None] * right).float().contiguous(), (left * roots).float().contiguous(), 1.0)
