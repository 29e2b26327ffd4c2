"""Keeping SGD stable under a Kronecker penalty on whole weights.

Along a direction in which the penalty has the curvature h, a step of SGD multiplies the distance to the anchor by
1 − lr·h, so the weights diverge once lr·h > 2. Unlike a diagonal, Kronecker factors hold the few very steep directions
of a layer, such as its mean input, and every task makes those steeper. So the gradient is multiplied by
min(1, 1 / (lr·h)) along each direction. That changes neither the loss nor its minima.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from perdure.fisher.elastic import ElasticWeights
from perdure.fisher.layers import as_matrix, as_weight, has_lora, weight_name
from perdure.fisher.statistics import add_statistics, pad_to


class StepLimit:
    """Shortens the gradients along which a step of SGD would pass the penalty's minimum. It leaves all others alone.

    Adam needs none, since its steps do not grow with the gradient.
    """

    def __init__(self) -> None:
        self._fishers: list[dict[str, Tensor]] = []
        self._bounds: dict[str, _MatrixBound | _DiagonalBound] = {}

    @torch.no_grad()
    def __call__(
        self, terms: Sequence[ElasticWeights], network: nn.Module, optimizer: torch.optim.Optimizer, strength: float
    ) -> None:
        if not isinstance(optimizer, torch.optim.SGD):
            return
        fishers = [term.fisher for term in terms]
        if list(map(id, fishers)) != list(map(id, self._fishers)):  # these dicts are replaced, never changed
            self._fishers, self._bounds = fishers, {} if has_lora(network) else _curvature_bounds(terms, network)
        rates = {parameter: float(group["lr"]) for group in optimizer.param_groups for parameter in group["params"]}
        for name, bound in self._bounds.items():
            parameter = network.get_parameter(name)
            rate = strength * rates.get(parameter, 0.0)
            if parameter.grad is not None and rate * bound.steepest > 1:
                parameter.grad.copy_(bound.shortened(parameter.grad, 1 / rate))


@dataclass
class _DiagonalBound:
    fisher: Tensor
    steepest: float

    def shortened(self, gradient: Tensor, limit: float) -> Tensor:
        return gradient * (limit / pad_to(self.fisher, gradient.shape).clamp_min(limit))


@dataclass
class _MatrixBound:
    """The curvature is at most `floor + curvatures[j]` along the input direction j, and `floor` along any other."""

    layer: nn.Module
    directions: Tensor  # [in, k], orthonormal
    curvatures: Tensor  # [k], falling, on the CPU
    floor: float

    @property
    def steepest(self) -> float:
        return self.floor + float(self.curvatures[0])

    def shortened(self, gradient: Tensor, limit: float) -> Tensor:
        matrix, elsewhere = as_matrix(self.layer, gradient), limit / max(limit, self.floor)
        steep = self.curvatures[self.floor + self.curvatures > limit]
        factors = (limit / (self.floor + steep) - elsewhere).to(matrix)
        directions = pad_to(self.directions[:, : len(steep)], (matrix.shape[1], len(steep))).to(matrix)
        return as_weight(self.layer, matrix.addmm(matrix @ directions * factors, directions.T, beta=elsewhere))


def _curvature_bounds(terms: Sequence[ElasticWeights], network: nn.Module) -> dict[str, _MatrixBound | _DiagonalBound]:
    """By parameter. Each term's G ⊗ X is at most γ·I ⊗ (root·rootᵀ + max(rest)·I), with γ ≥ G's top eigenvalue."""
    diagonals: dict[str, Tensor] = {}
    roots: dict[str, list[Tensor]] = defaultdict(list)
    floors: dict[str, float] = defaultdict(float)
    for term in terms:
        for key, value in term.fisher.items():
            name, _, kind = key.rpartition("/")
            if kind == "diagonal":
                diagonals = add_statistics(diagonals, {name: value})
            elif kind == "g_root":
                g, x = term.covariance(name, "g"), term.covariance(name, "x")
                top = float(torch.linalg.matrix_norm(g.root.double(), 2) ** 2 + g.rest.max())
                roots[name].append(top**0.5 * x.root.double())
                floors[name] += top * float(x.rest.max())
    bounds: dict[str, _MatrixBound | _DiagonalBound] = {
        name: _DiagonalBound(fisher, float(fisher.max())) for name, fisher in diagonals.items()
    }
    for name, own in roots.items():
        width = max(map(len, own))
        root = torch.cat([pad_to(one, (width, one.shape[1])) for one in own], dim=1)
        directions, singular, _ = torch.linalg.svd(root, full_matrices=False)
        inherited = bounds.get(weight_name(name))  # a layer that growth has added may have a diagonal too
        floor = floors[name] + (inherited.steepest if inherited else 0.0)
        layer = network.get_submodule(name)
        weight = layer.get_parameter("weight")
        bounds[weight_name(name)] = _MatrixBound(layer, directions.to(weight), singular.square().cpu(), floor)
    return bounds
