"""`growth.start=gradient`: new ranks and units start out the way that the gradient moved them in the survey."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from perdure.growth.additions import Addition

_ROW_LENGTH = 3**-0.5  # that of LoRA's usual random rows


@torch.no_grad()
def start_along_gradient(network: nn.Module, additions: Sequence[Addition], moves: Sequence[Tensor]) -> None:
    """`moves` are those of a `Finding`. No output changes."""
    for addition, move in zip(additions, moves, strict=True):
        layer, _, kind = addition.name.rpartition(".")
        parameter, before = network.get_parameter(addition.name), addition.before
        if kind == "lora_A" and not network.get_parameter(f"{layer}.lora_B")[:, before[0] :].any():
            _turn_ranks(parameter, before[0], move)
        elif kind == "weight" and parameter.dim() == 2 and 0 < before[1] < parameter.shape[1]:
            _turn_units(parameter[: before[0], before[1] :], move[: before[0], before[1] :])


def _turn_ranks(a: Tensor, old: int, move: Tensor) -> None:
    """The new rows of A become orthogonal, and span the part of their move to which the `old` rows are blind.

    The gradient of such a row is its column of B times ∂L/∂W, and B's is ∂L/∂W times the row. So the survey's steps
    are a power iteration towards that gradient's top singular vectors.
    """
    if old < len(a) <= a.shape[1]:  # or no direction is free
        basis, _ = torch.linalg.qr(torch.cat([a[:old], move[old:]]).double().T)
        a[old:] = _ROW_LENGTH * basis.T[old:]


def _turn_units(outgoing: Tensor, move: Tensor) -> None:
    """Each pair's +v and −v keep their sizes, so they still cancel, and take the signs in which they moved apart."""
    (v, opposite), (of_v, of_opposite) = outgoing.chunk(2, dim=1), move.chunk(2, dim=1)
    v.copy_(torch.where(of_v == of_opposite, v, v.copysign(of_v - of_opposite)))
    opposite.copy_(-v)
