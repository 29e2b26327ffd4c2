"""`growth.start=gradient`: new ranks and units start out the way that the gradient moved them in the survey."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from perdure.growth.additions import Addition
from perdure.lora.layer import LoRALayer, patches

_ROW_LENGTH = 3**-0.5  # that of LoRA's usual random rows


@torch.no_grad()
def start_along_gradient(network: nn.Module, additions: Sequence[Addition], moves: Sequence[Tensor]) -> None:
    """Turn new ranks and units the way that the survey moved them (a `Finding`'s `moves`). No output changes."""
    for addition, move in zip(additions, moves, strict=True):
        parameter, before = network.get_parameter(addition.name), addition.before
        if _layer_with_silent_ranks(network, addition) is not None:
            _turn_ranks(parameter, before[0], move)
        elif addition.name.endswith(".weight") and parameter.dim() == 2 and 0 < before[1] < parameter.shape[1]:
            _turn_units(parameter[: before[0], before[1] :], move[: before[0], before[1] :])


@torch.no_grad()
def shorten_new_ranks(network: nn.Module, additions: Sequence[Addition], run_a_batch: Callable[[], object]) -> None:
    """Shrink each new row of A until it responds to a batch no more than a random row would. No output changes.

    A gradient lies mostly along the strongest inputs, and a step of B moves the outputs by as much as the row responds.
    At their usual length, such rows would act like a learning rate that is many times too high.
    """
    with ExitStack() as hooks:
        for addition in additions:
            if (layer := _layer_with_silent_ranks(network, addition)) is not None:
                hooks.enter_context(layer.register_forward_pre_hook(partial(_shorten, addition.before[0])))
        run_a_batch()


def _layer_with_silent_ranks(network: nn.Module, addition: Addition) -> LoRALayer | None:
    """The layer to whose A it added rows, if their columns of B are still zero."""
    path, _, kind = addition.name.rpartition(".")
    layer = network.get_submodule(path)
    if not isinstance(layer, LoRALayer) or kind != "lora_A":
        return None
    return None if layer.lora_B[:, addition.before[0] :].any() else layer


def _shorten(old: int, layer: LoRALayer, inputs: tuple[Tensor, ...]) -> None:
    x = patches(layer.base, inputs[0]) if isinstance(layer.base, nn.Conv2d) else inputs[0]
    x, rows = x.flatten(0, -2).float(), layer.lora_A[old:]
    of_a_random_row = _ROW_LENGTH * x.square().mean().sqrt()
    responses = (x @ rows.T).square().mean(0).sqrt()
    rows *= (of_a_random_row / responses).nan_to_num(1).clamp(max=1)[:, None]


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
