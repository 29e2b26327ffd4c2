"""The sum of several terms' `ElasticWeights.penalty`, in few operations."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from perdure.fisher import penalties
from perdure.fisher.covariance import Covariance
from perdure.fisher.elastic import ElasticWeights, factor_names
from perdure.fisher.statistics import pad_to
from perdure.lora.layer import LoRALayer

_LARGE = 2**16  # entries from which a diagonal's passes over memory cost more than a custom operation


class FusedPenalty:
    """Kronecker layers of one shape are computed as a batch, and the diagonals of all terms as one."""

    def __init__(self) -> None:
        self._sources: list[object] = []

    def __call__(self, terms: Sequence[ElasticWeights], network: nn.Module) -> Tensor | None:
        sources = [part for term in terms for part in (term.fisher, term.anchor)]
        if list(map(id, sources)) != list(map(id, self._sources)):  # these dicts are replaced, never changed
            self._plan(terms, network)
            self._sources = list(sources)
        halves = [found for term in self._plain if (found := term.penalty(network)) is not None]
        for name, anchor, fisher, constant in self._diagonals:
            if (parameter := network.get_parameter(name)).requires_grad:
                halves.append(_Quadratic.apply(penalties.leading(parameter, anchor.shape), anchor, fisher) + constant)
        for names, (anchor_a, anchor_b, *sides) in self._stacks:
            layers: list[Any] = [network.get_submodule(name) for name in names]
            rank = max(layer.rank for layer in layers)  # zeros add nothing to an update
            a = torch.stack([pad_to(layer.lora_A, (rank, layer.in_features)) for layer in layers])
            b = torch.stack([pad_to(layer.lora_B, (layer.out_features, rank)) for layer in layers])
            u, v = penalties.change_factors(a, b, layers[0].scale, anchor_a, anchor_b)
            halves.append(penalties.kronecker_penalty(u, v, Covariance(*sides[:2]), Covariance(*sides[2:])) / 2)
        return torch.stack(halves).sum() if halves else None

    def _plan(self, terms: Sequence[ElasticWeights], network: nn.Module) -> None:
        self._plain = [ElasticWeights(dict(term.fisher), term.anchor) for term in terms]
        diagonals = defaultdict(list)
        stacks: dict[tuple[Any, ...], list[str]] = defaultdict(list)
        for number, term in enumerate(self._plain):
            for key, value in term.fisher.items():
                name, _, kind = key.rpartition("/")
                if kind == "diagonal":
                    diagonals[name, value.shape].append(term)
                elif kind == "g_root" and isinstance(layer := network.get_submodule(name), LoRALayer) and name:
                    stacks[number, layer.scale, *(tensor.shape for tensor in _parts(term, name))].append(name)
        self._diagonals = [
            (name, *_as_one([term.anchor[name] for term in own], [term.fisher.pop(f"{name}/diagonal") for term in own]))
            for (name, shape), own in diagonals.items()
            if len(own) > 1 or shape.numel() >= _LARGE
        ]
        self._stacks = []
        for (number, *_), names in stacks.items():
            if len(names) > 1:
                columns = zip(*(_parts(self._plain[number], name) for name in names), strict=True)
                self._stacks.append((names, [torch.stack(column) for column in columns]))
                for name in names:
                    del self._plain[number].fisher[f"{name}/g_root"]


def _parts(term: ElasticWeights, name: str) -> tuple[Tensor, ...]:
    anchors = (term.anchor[factor] for factor in factor_names(name))
    return *anchors, *term.covariance(name, "g"), *term.covariance(name, "x")


def _as_one(anchors: Sequence[Tensor], fishers: Sequence[Tensor]) -> tuple[Tensor, Tensor, float]:
    """½·Σₖ Fₖ(θ − θₖ)² = ½·F(θ − θ*)² + c, with F = ΣFₖ, θ* = ΣFₖθₖ / F and c the sum at θ*. Gives θ*, F and c."""
    if len(anchors) == 1:
        return anchors[0], fishers[0], 0.0
    pairs = list(zip(anchors, fishers, strict=True))
    total, weighted = torch.zeros(2, *anchors[0].shape, dtype=torch.float64, device=anchors[0].device)
    for anchor, fisher in pairs:
        total += fisher
        weighted += fisher.double() * anchor
    centre = torch.where(total > 0, weighted / total, anchors[-1])
    constant = sum(float((fisher * (centre - anchor).square()).sum()) for anchor, fisher in pairs) / 2
    return centre.to(anchors[0].dtype), total.to(fishers[0].dtype), constant


class _Quadratic(torch.autograd.Function):
    """½·Σ F·(θ − θ*)², whose gradient F·(θ − θ*) is found on the way."""

    @staticmethod
    def forward(context: Any, parameter: Tensor, anchor: Tensor, fisher: Tensor) -> Tensor:
        change = parameter - anchor
        gradient = fisher * change
        context.save_for_backward(gradient)
        return gradient.flatten().dot(change.flatten()) / 2

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream[0] * context.saved_tensors[0], None, None
