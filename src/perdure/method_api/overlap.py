"""How much a new task's inputs resemble the earlier tasks', which tells how much of a calibrated penalty it needs.

A Fisher takes each layer alone. But one layer can write where the next did not read, and the next learn to read there:
each change is nearly free, and together they are a new path through the network. Calibration allows for such paths.
They only reach an earlier task if its inputs look like the new one's. Otherwise the Fisher is about right as it is, and
the full penalty would only keep the new task from being learned.
"""

from collections.abc import Sequence
from functools import partial
from statistics import fmean

import torch

from perdure.fisher.covariance import Covariance, from_sketch, overlap, sketch, sketch_columns
from perdure.fisher.elastic import SHRINKAGE_OF_X, ElasticWeights, directions_of
from perdure.fisher.layers import kronecker_layers
from perdure.fisher.signals import layer_inputs
from perdure.training.context import Context

_ROWS = 96


def measure_overlap(
    context: Context, terms: Sequence[ElasticWeights], directions: int | None, shrinkage: float
) -> float | None:
    """The mean over layers and `terms` of the `overlap` of their stored X with that of the task under way.

    It is None if they have no layer in common. Every rank must call it.
    """
    overlaps = []
    for name, new in _second_moments(context, directions).items():
        for term in terms:
            if f"{name}/x_root" in term.fisher and _is_comparable(old := term.covariance(name, "x"), new):
                overlaps.append(overlap(old, new.shrunk(SHRINKAGE_OF_X * shrinkage)))
    return fmean(overlaps) if overlaps else None


def _is_comparable(old: Covariance, new: Covariance) -> bool:
    return len(old.rest) == len(new.rest) and bool(old.diagonal().sum() > 0)


def _second_moments(context: Context, directions: int | None) -> dict[str, Covariance]:
    """Σ x·xᵀ over some of the task's rows, for each Kronecker layer that they reach. It is cut as a stored X is."""
    network, device = context.network, context.device
    widths = {name: inputs for name, (_, inputs) in kronecker_layers(network).items()}
    if not widths:
        return {}
    layers, kept = {name: network.get_submodule(name) for name in widths}, directions_of(network, directions)
    sums = {}
    for name, width in widths.items():
        sums[f"{name}/sketch"] = torch.zeros(width, sketch_columns(width, kept.columns), device=device)
        sums[f"{name}/diagonal"] = torch.zeros(width, device=device)
    for batch in (part for whole in context.task_batches(_ROWS) for part in context.fisher_batches(whole)):
        for name, x in layer_inputs(network, partial(context.log_likelihoods, batch), layers):
            if context.counts(batch):
                sketched, diagonal = sketch(x.float(), kept.columns)
                sums[f"{name}/sketch"] += sketched
                sums[f"{name}/diagonal"] += diagonal
    sums = context.all_reduce(sums)
    return {
        name: from_sketch(sums[f"{name}/sketch"], sums[f"{name}/diagonal"], kept)
        for name in widths
        if 0 < sums[f"{name}/diagonal"].sum() < torch.inf
    }
