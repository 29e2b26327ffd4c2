"""A head that is scored with other weights than those that train: a closed-form head, or an aligned one."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from perdure.heads import alignment
from perdure.heads.base import CosineLayer, Head, TrainedHead
from perdure.heads.closed_form import SHARPNESS, ClosedFormHead
from perdure.heads.sums import ClassSums

NEVER = -1e30  # the bias of a class that has had no rows


def is_fitted(head: Head) -> bool:
    """Whether it is fitted to sums over the rows when a task ends."""
    return isinstance(head, ClosedFormHead) or (isinstance(head, TrainedHead) and head.align)


def is_temporary(tensor_name: str) -> bool:
    return ".temporary." in tensor_name


class FittedLayer(nn.Module):
    """`temporary` gives the loss in training, and the buffers `weight` and `bias` give the scores."""

    weight: Tensor
    bias: Tensor

    def __init__(self, temporary: nn.Module, width: int, outputs: int) -> None:
        super().__init__()
        self.temporary = temporary
        self.register_buffer("weight", torch.zeros(outputs, width))
        self.register_buffer("bias", torch.full((outputs,), NEVER))

    def forward(self, features: Tensor) -> Tensor:
        return self.temporary(features)

    def scores(self, features: Tensor) -> Tensor:
        if isinstance(self.temporary, CosineLayer):
            features = F.normalize(features, dim=-1)
        return F.linear(features, self.weight, self.bias)


@torch.no_grad()
def fit(head: Head, layers: Sequence[FittedLayer], labels: Sequence[str], sums: ClassSums) -> dict[str, float]:
    """Give `layers`, whose outputs side by side are `labels`, the weights that `sums` call for.

    Returns the settings that the head chose for itself.
    """
    rows = sums.rows_of(labels)
    chosen: dict[str, Any] = {}
    known = sums.counts()[rows] > 0
    if isinstance(head, ClosedFormHead):
        chosen = head.choose_settings(sums)
        weight, bias = (part[rows] for part in replace(head, **chosen).solve(sums))
    else:
        copies = [copy.deepcopy(layer.temporary).requires_grad_() for layer in layers]
        alignment.align(copies, sums.means()[rows], sums.covariance(alignment.SHRINKAGE), known)
        weight, bias = (torch.cat(parts) for parts in zip(*map(_as_linear, copies), strict=True))
    sizes = [len(layer.bias) for layer in layers]
    weight, bias = weight * known[:, None], bias.masked_fill(~known, NEVER)
    for layer, own_weight, own_bias in zip(layers, weight.split(sizes), bias.split(sizes), strict=True):
        layer.weight.copy_(own_weight)
        layer.bias.copy_(own_bias)
    return chosen


@torch.no_grad()
def start_from_means(
    layers: Sequence[FittedLayer], kept: Sequence[bool], labels: Sequence[str], sums: ClassSums, spread: float
) -> None:
    """Make the temporary heads, but for those that are `kept`, classify by the class means in `sums`.

    A random head would push the features in random directions until it had learned (Kumar et al. 2022). This one also
    holds the earlier classes where they now lie, so that new classes can be trained away from them without their rows.
    `spread` is the features' mean distance from their centre.
    """
    rows = sums.rows_of(labels)
    means, known = sums.means()[rows], sums.counts()[rows] > 0
    centre = means[known].mean(0)
    weight = F.normalize(means - centre, dim=1) * known[:, None] * SHARPNESS / max(spread, 1e-12)
    for layer, own, keep in zip(layers, weight.split([len(layer.bias) for layer in layers]), kept, strict=True):
        if not keep:
            for name, parameter in layer.temporary.named_parameters():
                parameter.copy_(own if name == "weight" else -own @ centre)


def _as_linear(layer: nn.Module) -> tuple[Tensor, Tensor]:
    """The weight and the bias with which `FittedLayer.scores` gives this layer's outputs."""
    weight, bias = layer.get_parameter("weight"), getattr(layer, "bias", None)
    if isinstance(layer, CosineLayer):
        return layer.scale * F.normalize(weight, dim=1), weight.new_zeros(len(weight))
    return weight, weight.new_zeros(len(weight)) if bias is None else bias
