"""Each linear layer's inputs and output gradients, from one batched pass.

Examples do not interact in evaluation mode, so the gradient of the summed log-likelihood at a layer's output
is, row by row, each example's own. With the layer's input, it gives every per-example weight gradient.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from perdure.errors import RunError


@dataclass
class Likelihoods:
    """What a model says about one batch."""

    values: Tensor  # [examples]: each example's log-likelihood, still attached to its graph
    #: [examples, tokens]: true at real tokens, false at padding. Or a function that gives it for a layer's name.
    mask: Tensor | Callable[[str], Tensor | None] | None = None


@dataclass
class LayerSignals:
    x: Tensor  # [examples, tokens, in], zero at padding
    g: Tensor  # [examples, tokens, out], zero at padding
    tokens: Tensor  # how many real tokens there are in all


@dataclass
class Signals:
    examples: int
    layers: dict[str, LayerSignals]  # only the layers that the likelihood depends on
    squared_gradients: dict[str, Tensor]  # Σ over examples, for the parameters that no hook can serve


@contextmanager
def evaluation_mode(network: nn.Module) -> Iterator[None]:
    """Switch to evaluation mode, then give every module back the mode that it had."""
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def catch_signals(
    network: nn.Module,
    likelihoods: Callable[[], Likelihoods],
    layers: Mapping[str, nn.Module],
    others: Mapping[str, nn.Parameter],
) -> Signals:
    """Run `likelihoods` once, in evaluation mode. No parameter's `.grad` is touched."""
    calls: list[tuple[str, Tensor, Tensor]] = []

    def recorder(name: str) -> Callable[[nn.Module, tuple[Tensor, ...], Tensor], Tensor]:
        def record(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            calls.append((name, inputs[0].detach(), output))
            return output.clone()  # an in-place activation must not rewrite the tensor that is watched

        return record

    with evaluation_mode(network), torch.enable_grad():
        with ExitStack() as hooks:
            for name, layer in layers.items():
                hooks.enter_context(layer.register_forward_hook(recorder(name)))
            result = likelihoods()
        # Some models read a layer's weight without calling it, and no hook sees that.
        called = {name for name, _, _ in calls}
        bypassed = {
            f"{name}.{own}": parameter
            for name, layer in layers.items()
            for own, parameter in layer.named_parameters(recurse=False)
            if name not in called and parameter.requires_grad
        }
        squared = _one_by_one(result.values, {**others, **_connected(result.values, bypassed)})
        outputs = [output for _, _, output in calls]
        gradients = torch.autograd.grad(result.values.sum(), outputs, allow_unused=True) if outputs else ()

    uses: dict[str, list[LayerSignals]] = {}
    for (name, x, _), g in zip(calls, gradients, strict=True):
        if g is not None:
            uses.setdefault(name, []).append(_by_example(name, x, g, result))
    return Signals(len(result.values), {name: _join(parts) for name, parts in uses.items()}, squared)


def _connected(values: Tensor, parameters: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    if not parameters:
        return {}
    gradients = torch.autograd.grad(values.sum(), list(parameters.values()), retain_graph=True, allow_unused=True)
    return {name: p for (name, p), gradient in zip(parameters.items(), gradients, strict=True) if gradient is not None}


def _one_by_one(values: Tensor, parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
    """Exact for any parameter (embeddings, norms, tied weights), at one backward pass an example."""
    sums = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    for value in values if parameters else ():
        gradients = torch.autograd.grad(value, list(parameters.values()), retain_graph=True, allow_unused=True)
        for total, gradient in zip(sums.values(), gradients, strict=True):
            if gradient is not None:
                total.addcmul_(gradient, gradient)
    return sums


def _by_example(name: str, x: Tensor, g: Tensor, result: Likelihoods) -> LayerSignals:
    examples, mask = len(result.values), result.mask(name) if callable(result.mask) else result.mask
    flattened = mask is not None and x.dim() == 2 and len(x) == mask.numel()
    if len(x) != examples and not flattened:
        raise RunError(
            f"Layer {name} gets an input of shape {list(x.shape)} for a batch of {examples}, so its rows "
            "cannot be told apart by example and it can have no Fisher. Leave it out of adapter.targets."
        )
    dtype = torch.promote_types(x.dtype, torch.float32)
    x = x.reshape(examples, -1, x.shape[-1]).to(dtype)
    g = g.reshape(examples, -1, g.shape[-1]).to(dtype)
    if mask is None or mask.shape != x.shape[:2]:  # a layer after pooling sees no padding
        return LayerSignals(x, g, x.new_tensor(x.shape[0] * x.shape[1]))
    padding = ~mask.bool().unsqueeze(-1)
    return LayerSignals(x.masked_fill(padding, 0), g.masked_fill(padding, 0), mask.sum().to(dtype))


def _join(uses: Sequence[LayerSignals]) -> LayerSignals:
    """A layer that runs several times in a pass is a layer that sees more tokens."""
    if len(uses) == 1:
        return uses[0]
    return LayerSignals(
        torch.cat([use.x for use in uses], dim=1),
        torch.cat([use.g for use in uses], dim=1),
        torch.stack([use.tokens for use in uses]).sum(),
    )
