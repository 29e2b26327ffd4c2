"""Which entries of which parameters a growth has added. A tensor's old entries stay in its leading block."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

Shapes = dict[str, list[int]]


def shapes_of(network: nn.Module) -> Shapes:
    return {name: list(parameter.shape) for name, parameter in network.named_parameters()}


@dataclass(frozen=True)
class Addition:
    """The entries of one parameter that lie within the shape `after`, and outside the shape `before`."""

    name: str
    before: list[int]  # all zeros for a new parameter
    after: list[int]

    def mask(self, like: Tensor) -> Tensor:
        """True at those entries of a tensor, which may have grown further since."""
        mask = torch.zeros_like(like, dtype=torch.bool)
        mask[tuple(map(slice, self.after))] = True
        mask[tuple(map(slice, self.before))] = False
        return mask


def added_since(shapes: Shapes, network: nn.Module) -> list[Addition]:
    """The entries that the trainable parameters have gained since they had `shapes`, in the network's order."""
    return [
        Addition(name, shapes.get(name, [0] * parameter.dim()), list(parameter.shape))
        for name, parameter in network.named_parameters()
        if parameter.requires_grad and shapes.get(name) != list(parameter.shape)
    ]
