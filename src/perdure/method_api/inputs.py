"""Measuring the directions that a layer's inputs take, for the methods that keep updates out of them."""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from perdure.fisher.covariance import principal_root, random_probe
from perdure.fisher.signals import layer_inputs
from perdure.lora.layer import LoRALayer, is_transposed, matrix_shape
from perdure.training.context import Context

_EXACT_WIDTH = 1024  # a d×d sum of this size is 4 MB
_SKETCH_COLUMNS = 256


def measure_inputs(context: Context, batches: Iterable[object], layers: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """The principal directions of each layer's inputs, over the real tokens of all ranks. Every rank must call it.

    A layer of up to 1,024 inputs is measured exactly. A wider one is sketched, and gets its top 256 directions.

    Args:
        context: The model and the task.
        batches: This rank's.
        layers: Linear layers or convolutions, with or without LoRA, by their paths in the network.

    Returns:
        For each layer R [in, directions], with R·Rᵀ = Σ x·xᵀ. Its columns are orthogonal, and the longest come first.
        They are zero for a layer that was never called.
    """
    widths = {name: _input_width(layer) for name, layer in layers.items()}
    wide = {width for width in widths.values() if width > _EXACT_WIDTH}
    probes = {width: random_probe(width, torch.float32, context.device, _SKETCH_COLUMNS) for width in wide}
    sums = {name: torch.zeros(width, _directions(width), device=context.device) for name, width in widths.items()}
    for batch in (part for whole in batches for part in context.fisher_batches(whole)):
        for name, x in layer_inputs(context.network, partial(context.log_likelihoods, batch), layers):
            if context.counts(batch):
                x = x.float()
                sums[name].addmm_(x.T, x @ probes[widths[name]] if widths[name] in probes else x)
    # One at a time, so that there is never a second copy of all.
    return {
        name: principal_root(context.all_reduce({name: sums.pop(name)})[name], probes.get(width))
        for name, width in widths.items()
    }


def measured_input_bytes(layers: Mapping[str, nn.Module]) -> int:
    """The size of what `measure_inputs` returns.

    Args:
        layers: As it is given them.
    """
    return 4 * sum(width * _directions(width) for width in map(_input_width, layers.values()))


def _directions(width: int) -> int:
    return width if width <= _EXACT_WIDTH else _SKETCH_COLUMNS


def _input_width(layer: nn.Module) -> int:
    if isinstance(layer, LoRALayer):
        return layer.in_features
    return matrix_shape(layer.get_parameter("weight"), is_transposed(layer))[1]
