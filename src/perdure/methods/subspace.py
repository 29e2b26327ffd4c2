"""What `gpm` and `inflora` share: the subspace of a layer's inputs that the earlier tasks have used."""

import torch
from torch import Tensor

_NOISE = 1e-5  # a direction this much shorter than the inputs is float32's rounding


def free_directions(inputs: Tensor, basis: Tensor | None) -> tuple[Tensor, Tensor]:
    """The principal directions [in, k] of `inputs` [in, n] outside the orthonormal `basis`, and the energy in each."""
    rest = inputs.double()
    if basis is not None:
        rest = rest - basis.double() @ (basis.double().T @ rest)
    directions, lengths, _ = torch.linalg.svd(rest, full_matrices=False)
    count = int((lengths > _NOISE * inputs.norm()).sum())
    directions = directions[:, :count]
    # An SVD may give either sign, and another device must find the same.
    signs = directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()
    return (directions * signs).to(inputs.dtype), lengths[:count].square()


def extended(basis: Tensor | None, inputs: Tensor, threshold: float) -> Tensor:
    """`basis` with the fewest further directions by which it holds `threshold` of the energy of `inputs`."""
    directions, energies = free_directions(inputs, basis)
    left_out = energies.flip(0).cumsum(0).flip(0)  # if it stopped before each direction
    count = int((left_out > (1 - threshold) * inputs.double().square().sum()).sum())
    return torch.cat([*([] if basis is None else [basis]), directions[:, :count]], dim=1)
