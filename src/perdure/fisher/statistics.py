"""Sums of per-example statistics over a batch, and their discounted average over many batches.

Statistics are a flat dict of tensors, keyed "<parameter or layer name>/<kind>":

    diagonal                 Σ (∂ℓ/∂θ)², for one parameter
    product                  Σ (∂ℓ/∂W)², [out, in], for one LoRA layer's whole weight
    x_sketch, x_diagonal     Σ x·xᵀ over the layer's real tokens (see `covariance.sketch`), and `tokens`
    g_sketch, g_diagonal     Σ g·gᵀ likewise

with the number of examples under "examples". All are sums, so batches and ranks simply add.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from perdure.fisher.covariance import SKETCH_COLUMNS, sketch
from perdure.fisher.layers import kronecker_layers, layer_shape, measured_layers
from perdure.fisher.signals import LayerSignals, Likelihoods, catch_signals, evaluation_mode, has_examples_first
from perdure.lora.layer import LoRALayer, is_transposed

SPACES = ("kronecker", "product", "factors")
_CHUNK_ELEMENTS = 2**24  # per-example gradients are formed this many numbers at a time

Statistics = dict[str, Tensor]
Compression = Callable[[Tensor], Mapping[str, Tensor]]


def measure(
    network: nn.Module,
    likelihoods: Callable[[], Likelihoods],
    space: str,
    compress: Compression | None = None,
    columns: int = SKETCH_COLUMNS,
) -> Statistics:
    """The statistics of one batch for every trainable parameter of `network`.

    LoRA layers are measured in `space`, and in "kronecker" so are all `kronecker_layers`. Every other parameter gets
    its diagonal Fisher. `compress` turns a layer's "product" into smaller sums before the next layer's is formed.
    `columns` are those of a wide Kronecker factor's sketch.
    """
    layers = measured_layers(network, space)
    served = {parameter for layer in layers.values() for parameter in layer.parameters(recurse=False)}
    others = {name: p for name, p in network.named_parameters() if p.requires_grad and p not in served}
    factored = kronecker_layers(network) if space == "kronecker" else {}
    found: dict[str, Statistics] = {}

    @torch.no_grad()
    def take(name: str, signals: LayerSignals) -> None:
        if isinstance(layer := layers[name], LoRALayer):
            found[name] = _lora(layer, signals, space, columns)
        else:
            found[name] = _whole(layer, signals, name in factored, columns)
        if compress is not None and "/product" in found[name]:
            found[name] = {f"/{kind}": value for kind, value in compress(found[name]["/product"]).items()}

    examples, squared = catch_signals(network, likelihoods, layers, others, take)
    sums = {f"{name}/diagonal": value for name, value in squared.items()}
    bypassed = {name.rpartition(".")[0] for name in squared.keys() - others.keys()}
    for name, layer in layers.items():  # in their own order, which is the same on every rank
        if name not in bypassed:
            if name not in found:
                take(name, _silence(layer))
            sums.update({(name + key).lstrip("."): value for key, value in found[name].items()})
    sums["examples"] = next(iter(sums.values())).new_tensor(examples)
    return sums


def rows_are_examples(network: nn.Module, likelihoods: Callable[[int], Likelihoods]) -> bool:
    """Whether `measure` can take a whole batch: whether each layer's input has its examples on the first axis.

    Swin has windows there, DeBERTa also sends relative positions through its layers, and XLNet has time first.
    `likelihoods` runs the network on the given number of copies of one example.
    """
    shapes: list[tuple[str, torch.Size]] = []
    with ExitStack() as hooks, evaluation_mode(network), torch.no_grad():
        for name, layer in measured_layers(network, "kronecker").items():
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda _, inputs, name=name: shapes.append((name, inputs[0].shape)))
            )
        for copies in (1, 2):
            found = likelihoods(copies)
            if not all(has_examples_first(name, shape, found) for name, shape in shapes):
                return False
            shapes.clear()
    return True


def add_statistics(total: Mapping[str, Tensor], batch: Mapping[str, Tensor], discount: float = 1.0) -> Statistics:
    """discount·total + batch. A tensor that has grown since `total` keeps its history in its leading block.

    Args:
        total: The sums so far.
        batch: The new ones.
        discount: What the old ones are multiplied by.
    """
    result = dict(total) if discount == 1 else {key: discount * value for key, value in total.items()}
    for key, value in batch.items():
        result[key] = value + pad_to(result[key], value.shape) if key in result else value
    return result


def pad_to(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A tensor with zeros where it has grown, at the end of each dimension.

    Args:
        tensor: As it was.
        shape: What it has grown to.
    """
    if tensor.shape == tuple(shape):
        return tensor
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=True)
    return F.pad(tensor, [pad for old, new in sizes for pad in (0, new - old)])


def _silence(layer: nn.Module) -> LayerSignals:
    """The signals of a layer that the batch did not reach. Every rank must report the same keys."""
    like = layer.get_parameter("lora_A" if isinstance(layer, LoRALayer) else "weight")
    outputs, inputs = layer_shape(layer)
    return LayerSignals(like.new_zeros(1, 1, inputs), like.new_zeros(1, 1, outputs), like.new_zeros(()))


def _squared_gradient(g: Tensor, x: Tensor) -> Tensor:
    """Σₙ (Σₜ gₙₜ·xₙₜᵀ)², for g [n, t, out] and x [n, t, in]: each example's gradient, squared, then summed."""
    if g.shape[1] == 1:
        return g[:, 0].square().T @ x[:, 0].square()
    total = g.new_zeros(g.shape[2], x.shape[2])
    size = max(1, _CHUNK_ELEMENTS // total.numel())
    for g_chunk, x_chunk in zip(g.split(size), x.split(size), strict=True):
        total += (g_chunk.mT @ x_chunk).square().sum(0)
    return total


def _whole(layer: nn.Module, signals: LayerSignals, factored: bool, columns: int) -> Statistics:
    x, g = signals.x, signals.g
    trainable = {name for name, p in layer.named_parameters() if p.requires_grad}
    sums = {}
    if factored:
        sums = _kronecker(signals, columns)
    elif "weight" in trainable:
        squares = _squared_gradient(x, g) if is_transposed(layer) else _squared_gradient(g, x)
        sums[".weight/diagonal"] = squares.view_as(layer.get_parameter("weight"))
    if "bias" in trainable:
        sums[".bias/diagonal"] = g.sum(1).square().sum(0)
    return sums


def _lora(layer: LoRALayer, signals: LayerSignals, space: str, columns: int) -> Statistics:
    x, g = signals.x, signals.g
    if space == "factors":
        return {
            ".lora_A/diagonal": _squared_gradient(layer.scale * (g @ layer.lora_B), x),
            ".lora_B/diagonal": _squared_gradient(g, layer.scale * (x @ layer.lora_A.T)),
        }
    if space == "product":
        return {"/product": _squared_gradient(g, x)}
    return _kronecker(signals, columns)


def _kronecker(signals: LayerSignals, columns: int) -> Statistics:
    sums = {"/tokens": signals.tokens}
    sums["/x_sketch"], sums["/x_diagonal"] = sketch(signals.x.flatten(0, 1), columns)
    sums["/g_sketch"], sums["/g_diagonal"] = sketch(signals.g.flatten(0, 1), columns)
    return sums
