"""What a trained model is, beyond its base: weights and optimiser moments, by parameter name.

`trained_weights` says which tensors those are, and `put_weights` puts them back. Checkpoints, roll-back, `init_from`,
adapters' folders and online learning all go through these two, so the model that is saved is the one that was scored.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from perdure.errors import InputError
from perdure.lora import lora_layers
from perdure.models.network import Network

Moments = dict[str, dict[str, Any]]
_OF_AN_ADAPTER = (".lora_A", ".lora_B", ".kept_A", ".kept_B")


def frozen_names(network: nn.Module) -> set[str]:
    return {name for name, p in network.named_parameters(remove_duplicate=False) if not p.requires_grad}


def settle_base(
    network: Network, prepare: Callable[[Network], None] | None = None, watch_parameters: bool = False
) -> None:
    """Call a method's `prepare`, which may freeze weights. What is frozen then is the base, which nothing need store.

    The base's buffers are watched for changes, those by `prepare` included. So are its parameters, with
    `watch_parameters`: that costs a pass over them at each checkpoint, and only a method from outside changes them.
    """
    live, frozen = network.backbone.state_dict(prefix="backbone.", keep_vars=True), frozen_names(network)
    buffers = {name for name, tensor in live.items() if not isinstance(tensor, nn.Parameter)}
    watched = buffers | (frozen & live.keys() if watch_parameters else set())
    network.checksums = {name: _checksum(live[name]) for name in watched}
    if prepare is not None:
        prepare(network)
    if not network.history:  # what has grown is not the base's, frozen or not
        network.frozen_base = frozen_names(network) - network.changed_base
    for name in network.frozen_base - frozen if watch_parameters else ():
        network.checksums[name] = _checksum(network.get_parameter(name))


def trained_weights(network: nn.Module, frozen_base: Collection[str] | None = None) -> dict[str, Tensor]:
    """All that training can change or has changed, buffers included. These are the live tensors, not copies.

    A `Network` knows its own frozen base. For any other module, `frozen_base` names the tensors to leave out.
    """
    live = network.state_dict(keep_vars=True)
    if frozen_base is None:
        assert isinstance(network, Network)
        for name, checksum in list(network.checksums.items()):
            if name not in live or live[name].requires_grad or _checksum(live[name]) != checksum:
                _note_change(network, name)
        frozen_base = network.frozen_base
    return {name: tensor.detach() for name, tensor in live.items() if name not in frozen_base}


def put_weights(network: Network, stored: Mapping[str, Tensor], prefix: str = "") -> None:
    """The reverse of `trained_weights`, for those of them whose names begin with `prefix`.

    A tensor of the base that changed only after `stored` was taken stays as it is: its first value is not kept.
    """
    for name in network.frozen_base & stored.keys():
        _note_change(network, name)
    parameters = dict(network.named_parameters(remove_duplicate=False))
    for name in network.changed_base & stored.keys() & parameters.keys():
        parameters[name].data = parameters[name].data.to(stored[name].dtype)
    later = network.changed_base - stored.keys()
    live = {name: t for name, t in trained_weights(network).items() if name.startswith(prefix) and name not in later}
    load_weights(live, stored)


def _note_change(network: Network, name: str) -> None:
    network.checksums.pop(name, None)
    network.frozen_base.discard(name)
    if not name.endswith(_OF_AN_ADAPTER):
        network.changed_base.add(name)


def _checksum(tensor: Tensor) -> int:
    """The sum of its bits as integers, which is the same on any device."""
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return int(tensor.detach().view(bits).sum())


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
            live[name].data = tensor.to(own[name].device, own[name].dtype)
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
