"""A model's trained tensors and their optimiser moments, by name. `state.model_state` builds on these."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from perdure.lora import lora_layers
from perdure.models.loading.sharding import is_sharded
from perdure.models.network import Network
from perdure.system.errors import InputError

Moments = dict[str, dict[str, Any]]
#: How the names of a LoRA layer's buffers for its earlier, frozen updates end.
OF_KEPT_UPDATES = (".kept_A", ".kept_B", ".kept_shares")
_OF_AN_ADAPTER = (".lora_A", ".lora_B", ".magnitudes", *OF_KEPT_UPDATES)


def frozen_names(network: nn.Module) -> set[str]:
    return {name for name, p in network.named_parameters(remove_duplicate=False) if not p.requires_grad}


def settle_base(
    network: Network, prepare: Callable[[Network], None] | None = None, watch_parameters: bool = False
) -> None:
    """Call a method's `prepare`, which may freeze weights. What is frozen then is the base, which nothing need store.

    The base's buffers are watched for changes, those by `prepare` included. So are its parameters, with
    `watch_parameters`: that costs a pass over them at each checkpoint, unless the method `leaves_base_alone`.
    """
    live, frozen = network.backbone.state_dict(prefix="backbone.", keep_vars=True), frozen_names(network)
    buffers = {name for name, tensor in live.items() if not isinstance(tensor, nn.Parameter)}
    watched = (buffers | (frozen & live.keys() if watch_parameters else set())) - network.lineage.added
    network.lineage.checksums = {name: _checksum(live[name]) for name in watched}
    if prepare is not None:
        prepare(network)
    if not network.lineage.growth:  # what has grown is not the base's, frozen or not
        network.lineage.frozen = frozen_names(network) - network.lineage.changed - network.lineage.added
    if watch_parameters:
        for name in network.lineage.frozen - frozen:
            network.lineage.checksums[name] = _checksum(network.get_parameter(name))


def trained_weights(network: nn.Module) -> dict[str, Tensor]:
    """All that training can change or has changed, buffers included. These are the live tensors, not copies.

    A `Network` knows its own frozen base. Of any other module, whatever is frozen now is left out.
    """
    live = network.state_dict(keep_vars=True)
    if isinstance(network, Network):
        for name, checksum in list(network.lineage.checksums.items()):
            if name not in live or live[name].requires_grad or _checksum(live[name]) != checksum:
                _note_change(network, name)
    frozen = network.lineage.frozen if isinstance(network, Network) else frozen_names(network)
    trained = {name: tensor.detach() for name, tensor in live.items() if name not in frozen}
    if sharded := [name for name, tensor in trained.items() if is_sharded(tensor)]:
        raise InputError(f"trainer.strategy=fsdp shards {sharded[0]}, which this run changes. Use ddp instead.")
    return trained


def claim_for_training(network: Network, stored: Mapping[str, Tensor]) -> set[str]:
    """Note the base's tensors that `stored` replaces, and give them its precision.

    Returns those that changed only after `stored` was taken. They stay as they are, as their first value is not kept.
    """
    for name in network.lineage.frozen & stored.keys():
        _note_change(network, name)
    parameters = dict(network.named_parameters(remove_duplicate=False))
    for name in network.lineage.changed & stored.keys() & parameters.keys():
        parameters[name].data = parameters[name].data.to(stored[name].dtype)
    return network.lineage.changed - stored.keys()


def _note_change(network: Network, name: str) -> None:
    network.lineage.checksums.pop(name, None)
    network.lineage.frozen.discard(name)
    if not name.endswith(_OF_AN_ADAPTER):
        network.lineage.changed.add(name)


def _checksum(tensor: Tensor) -> int:
    """The sum of its bits as integers, which is the same on any device."""
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    own: Any = tensor.detach()
    return int((own.to_local() if is_sharded(own) else own).view(bits).sum())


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


def renew_adapters(network: nn.Module, stored: Mapping[str, Tensor], only_misfits: bool = False) -> None:
    """Give each LoRA layer new parameters, with its rank and its kept ranks in `stored`, ready for `load_weights`."""
    for path, layer in lora_layers(network).items():
        if f"{path}.lora_A" in stored:
            parts = ("lora_A", "kept_A", "magnitudes")
            wanted = [len(stored.get(f"{path}.{part}", ())) for part in parts]
            if not only_misfits or wanted != [0 if (t := getattr(layer, part)) is None else len(t) for part in parts]:
                layer.renew(*wanted)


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
