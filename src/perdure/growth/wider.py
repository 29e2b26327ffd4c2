"""Net2Wider (Chen et al. 2016): more hidden units, and the same outputs."""

import torch
from torch import Tensor, nn

from perdure.growth.change import Change
from perdure.lora import LoRALayer
from perdure.models.network import Network

_FRESH_SIZE = 0.1  # of a fresh unit's weights, as a share of those that nn.Linear draws


@torch.no_grad()
def widen(network: Network, units: int, layer: str | None = None, fresh: bool = False) -> Change:
    """Copy `units`/2 units of one hidden `layer`, or of each, twice. The two go out through weights +v and −v.

    The shares of a unit's outgoing weight w are thus w, +v and −v, where the paper has w/2 and w/2. That breaks
    the symmetry without noise, and no old weight changes, so anchors, moments and LoRA updates all stay true.
    |v| is the mean size of its row, which leaves a ternary layer's scale as it is.

    If `fresh`, a pair is no copy where all of a layer's weights train, but starts near zero.
    """
    before, change = network.state_dict(), Change()
    for producers, consumers in network.hidden_layers():
        if layer not in (None, producers[0]):
            continue
        weight = _plain(network.get_submodule(producers[0])).get_parameter("weight")
        width, change.fresh = len(weight), fresh and weight.requires_grad
        source = torch.randperm(width).repeat(-(-units // (2 * width)))[: units // 2].repeat(2)
        for path in producers:
            _add_outputs(network.get_submodule(path), source, change.fresh)
            change.rows[path] = source
        for path in consumers:
            _add_inputs(network.get_submodule(path), units)
            change.columns[path] = source
    network.note_width()
    after = network.state_dict()
    change.replaced = {name: tensor for name, tensor in before.items() if tensor.shape != after[name].shape}
    return change


def _add_outputs(layer: nn.Module, source: Tensor, fresh: bool) -> None:
    for owner, name in ((_plain(layer), "weight"), (_plain(layer), "bias"), (layer, "lora_B"), (layer, "kept_B")):
        if (tensor := getattr(owner, name, None)) is not None:
            _put(owner, name, torch.cat([tensor, _fresh_pairs(tensor[source]) if fresh else tensor[source]]))
    _note_sizes(layer)


def _fresh_pairs(like: Tensor) -> Tensor:
    """Small weights for new pairs of units, or zeros for a bias. Larger ones would be penalised from the start."""
    bound = _FRESH_SIZE / like.shape[1] ** 0.5 if like.dim() == 2 else 0
    half = torch.empty(like[::2].shape).uniform_(-bound, bound).to(like)
    return torch.cat([half, half])


def _add_inputs(layer: nn.Module, units: int) -> None:
    weight = _plain(layer).get_parameter("weight")
    signs = torch.randint(2, (len(weight), units // 2)).to(weight) * 2 - 1
    # An earlier task's head could not answer the copies' drifting apart, so it does not hear them at all.
    listens = any(parameter.requires_grad for parameter in layer.parameters())
    v = listens * signs * weight.double().abs().mean(1, keepdim=True).to(weight)
    _put(_plain(layer), "weight", torch.cat([weight, v, -v], dim=1))
    for name in ("lora_A", "kept_A"):
        if (tensor := getattr(layer, name, None)) is not None:
            _put(layer, name, nn.functional.pad(tensor, (0, units)))
    _note_sizes(layer)


def _plain(layer: nn.Module) -> nn.Module:
    return layer.base if isinstance(layer, LoRALayer) else layer


def _put(owner: nn.Module, name: str, value: Tensor) -> None:
    old = getattr(owner, name)
    setattr(owner, name, nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value)


def _note_sizes(layer: nn.Module) -> None:
    outputs, inputs = _plain(layer).get_parameter("weight").shape
    for module in (layer, _plain(layer)):
        vars(module).update(out_features=outputs, in_features=inputs)
