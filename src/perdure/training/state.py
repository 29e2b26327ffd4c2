"""Weights and optimiser moments by parameter name, so that they survive growth and a change of process."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from perdure.errors import InputError
from perdure.lora import lora_layers

Moments = dict[str, dict[str, Any]]


def frozen_names(network: nn.Module) -> set[str]:
    return {name for name, p in network.named_parameters(remove_duplicate=False) if not p.requires_grad}


def trained_weights(network: nn.Module, frozen_base: Collection[str]) -> dict[str, Tensor]:
    """All that training can change, statistics in buffers included. These are the live tensors, not copies."""
    return {name: tensor for name, tensor in network.state_dict().items() if name not in frozen_base}


@torch.no_grad()
def load_weights(live: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    """Copy `stored` into `live`, or change nothing if they differ in any name or shape."""
    for name in sorted(live.keys() | stored.keys()):
        here, there = (f"shape {list(t[name].shape)}" if name in t else "no such tensor" for t in (live, stored))
        if here != there:
            raise InputError(
                f"The saved weights do not fit the model: for {name} they have {there}, and the model has "
                f"{here}. Use the model and adapter settings that they were trained with."
            )
    for name, tensor in live.items():
        tensor.copy_(stored[name])


def fit_adapters(network: nn.Module, stored: Mapping[str, Tensor], grown: bool = True) -> None:
    """Give each LoRA layer its kept ranks in `stored`, and if `grown` its rank there, ready for `load_weights`."""
    for path, layer in lora_layers(network).items():
        if f"{path}.lora_A" in stored:
            layer.renew(len(stored[f"{path}.lora_A"]) if grown else layer.rank, len(stored.get(f"{path}.kept_A", ())))


@contextmanager
def borrowed_weights(network: nn.Module, stored: Mapping[str, Tensor]) -> Iterator[None]:
    """Compute with `stored`, without gradients, and then have the very same tensors back.

    The parameters stay the objects that the optimiser and DDP know, even where their shapes differ meanwhile.
    """
    live = network.state_dict(keep_vars=True)
    own = {name: live[name].data for name in stored}
    try:
        for name, tensor in stored.items():
            live[name].data = tensor.to(own[name].device)
        with torch.no_grad():
            yield
    finally:
        for name, tensor in own.items():
            live[name].data = tensor


def moments(network: nn.Module, optimizer: torch.optim.Optimizer) -> Moments:
    return {name: dict(optimizer.state[p]) for name, p in network.named_parameters() if p in optimizer.state}


def load_moments(network: nn.Module, optimizer: torch.optim.Optimizer, stored: Moments) -> None:
    """Give a new optimiser the moments of those of its parameters that have some."""
    names = {parameter: name for name, parameter in network.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state = {
        index: {key: _fitted(key, value, parameter) for key, value in stored[names[parameter]].items()}
        for index, parameter in enumerate(parameters)
        if names[parameter] in stored
    }
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


def _fitted(key: str, moment: Any, parameter: Tensor) -> Any:
    """A copy of a moment, extended to a parameter that has grown.

    New entries start with no momentum but with the mean second moment: with zero, and Adam's bias correction
    long over, their first steps would be several times the learning rate.
    """
    if not isinstance(moment, Tensor):
        return moment
    if moment.dim() == 0 or moment.shape == parameter.shape:
        return moment.clone()
    grown = moment.new_full(parameter.shape, float(moment.mean()) if key == "exp_avg_sq" else 0.0)
    grown[tuple(slice(size) for size in moment.shape)] = moment
    return grown
