"""Net2Deeper (Chen et al. 2016): one more layer or block, and the same outputs.

It always goes last, so that no old tensor changes its name, and T5's first block keeps its position bias.
"""

import copy
import re
from typing import Any

import torch
from torch import nn

from perdure.errors import InputError
from perdure.fisher.statistics import measure_as_adapter
from perdure.growth.change import Change
from perdure.lora import LoRALayer, lora_layers
from perdure.lora.inject import remove
from perdure.lora.layer import is_linear
from perdure.models.hf_network import HubNetwork
from perdure.models.mlp import LayeredNetwork
from perdure.models.network import Network

# By model type, the layers through which a block adds to the residual stream.
_WRITERS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma"), r"self_attn\.o_proj|mlp\.(.+\.)?down_proj"),
    **dict.fromkeys(("bert", "roberta"), r"(attention\.)?output\.dense"),
    # `output.dense` and `weights_out` are DINOv2's names in transformers 5.17.
    **dict.fromkeys(("vit", "dinov2"), r"attention\.(o_proj|output\.dense)|mlp\.(fc2|down_proj|weights_out)"),
    "gpt2": r"(attn|mlp)\.c_proj",
    "t5": r".+\.(o|wo)",
}
_NORM_COMES_LAST = ("bert", "roberta")


def check(network: Network, clone: bool) -> None:
    if isinstance(network, LayeredNetwork):
        if not network.ends_in_relu():
            raise InputError(
                "growth=depth inserts a layer after a ReLU, and this model has none between its last two linear "
                "layers. Give model.hidden a width; or in a module of your own, put the three in an nn.Sequential."
            )
        hidden = [network.get_submodule(producers[0]) for producers, _ in network.hidden_layers()]
        if clone and hidden[-1].in_features != hidden[-1].out_features:
            raise InputError(
                "growth.init=clone needs a square last hidden layer. End model.hidden in two equal widths."
            )
        return
    kind = network.backbone.config.model_type if isinstance(network, HubNetwork) else type(network).__name__
    if kind not in _WRITERS:
        raise InputError(
            f"growth=depth cannot add a block to a {kind} model. Use growth=rank, or one of these types: "
            f"{', '.join(_WRITERS)}."
        )
    assert isinstance(network, HubNetwork)
    if any(len(_writers(network, stack[-1])) < 2 for stack in network.stacks().values()):  # attention's and the MLP's
        raise InputError(
            f"growth=depth does not know the layers of a {kind} block in this version of transformers, so a new block "
            "would change the outputs. Use growth=rank."
        )


@torch.no_grad()
def deepen(network: Network, clone: bool = False, lora: bool = False) -> Change:
    """With `lora` the new part is frozen under a LoRA of its own. Otherwise all of it trains."""
    change = Change(exact=not clone)
    if isinstance(network, LayeredNetwork):
        _insert_layer(network, change, lora)
        return change
    assert isinstance(network, HubNetwork)
    for path, stack in network.stacks().items():
        source, new = f"{path}.{len(stack) - 1}", f"{path}.{len(stack)}"
        stack.append(_next_block(network, stack, lora))
        change.copied[new] = source
        _neutralise(network, change, source, new)
    network.note_depth()
    if change.exact:
        live = network.state_dict()
        for name, value in change.carry({}).items():
            live[name].copy_(value)
    return change


@torch.no_grad()
def parameters_added(network: Network, lora: bool) -> int:
    if isinstance(network, LayeredNetwork):
        parts = [_next_layer(network, False, lora)]
    else:
        assert isinstance(network, HubNetwork)
        parts = [_next_block(network, stack, lora) for stack in network.stacks().values()]
    return sum(parameter.numel() for part in parts for parameter in part.parameters())


def _insert_layer(network: LayeredNetwork, change: Change, lora: bool) -> None:
    """The identity, since ReLU(ReLU(x)) = ReLU(x)."""
    consumers, identity = network.hidden_layers()[-1][1], _next_layer(network, False, lora)
    path = network.insert_layer(_next_layer(network, not change.exact, lora))
    change.neutral = identity.state_dict(prefix=f"{path}.")
    change.inserted[path] = consumers


def _next_layer(network: LayeredNetwork, clone: bool, lora: bool) -> nn.Module:
    last: Any = network.get_submodule(network.hidden_layers()[-1][0][0])
    layer = nn.Linear(last.out_features, last.out_features, device=last.weight.device)
    layer.weight.copy_(last.weight if clone else torch.eye(last.out_features))
    layer.bias.copy_(last.bias if clone and last.bias is not None else torch.zeros(()))
    return _adapted(layer, network) if lora else _trained_whole(layer)


def _next_block(network: HubNetwork, stack: nn.ModuleList, lora: bool) -> nn.Module:
    configs = {id(config): config for module in stack[-1].modules() if (config := getattr(module, "config", None))}
    block = copy.deepcopy(stack[-1], configs)
    for module in list(block.modules()):
        if getattr(module, "layer_idx", None) is not None:
            vars(module)["layer_idx"] = len(stack)  # its place in the cache
        if getattr(module, "has_relative_attention_bias", False):
            vars(module)["has_relative_attention_bias"] = False
            del module.relative_attention_bias
    if not lora:
        for layer in lora_layers(block).values():
            layer.merge()
        remove(block)
        return _trained_whole(block)
    # The writers need an update of their own: at zero and frozen, they would keep the whole block silent.
    for path in _writers(network, block):
        if not isinstance(block.get_submodule(path), LoRALayer):
            block.set_submodule(path, _adapted(block.get_submodule(path), network))
    for name, parameter in block.named_parameters():
        parameter.requires_grad_(name.endswith(("lora_A", "lora_B")))
    return block


def _neutralise(network: HubNetwork, change: Change, source: str, new: str) -> None:
    block = network.get_submodule(new)
    values = {name: tensor.clone() for name, tensor in block.state_dict().items()}
    writers = tuple(f"{path}." for path in _writers(network, block))
    for name, tensor in values.items():
        if name.startswith(writers) and not name.endswith("_A"):
            tensor.zero_()
    if network.backbone.config.model_type in _NORM_COMES_LAST:
        # A normalised vector passes a plain LayerNorm unchanged. So the source's last γ and β go to the very end,
        # and the two norms before them become plain.
        for part, plain in (("weight", 1), ("bias", 0)):
            old = f"{source}.output.LayerNorm.{part}"
            change.replaced[old] = network.get_parameter(old).detach().clone()
            change.neutral[old] = torch.full_like(change.replaced[old], plain)
            change.handed_over[f"{new}.output.LayerNorm.{part}"] = old
            values[f"attention.output.LayerNorm.{part}"].fill_(plain)
    change.neutral |= {f"{new}.{name}": tensor for name, tensor in values.items()}


def _writers(network: HubNetwork, block: nn.Module) -> list[str]:
    pattern = _WRITERS[network.backbone.config.model_type]
    return [path for path, _ in block.named_modules() if re.fullmatch(pattern, path)]


def _trained_whole(part: nn.Module) -> nn.Module:
    for layer in filter(is_linear, part.modules()):
        measure_as_adapter(layer)
    return part.float().requires_grad_(True)


def _adapted(layer: nn.Module, network: Network) -> LoRALayer:
    like = list(lora_layers(network).values())[-1]
    return LoRALayer(layer, like.rank, like.scale * like.rank, like.dropout)
