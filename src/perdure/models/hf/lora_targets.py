"""The layers that LoRA adapts in a Hugging Face model when the user names none."""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from perdure.lora.layer import is_linear

# What the architectures call their query, key and value projections.
_ATTENTION_INPUTS = frozenset(
    {"query", "key", "value", "q", "k", "v", "q_proj", "k_proj", "v_proj", "q_lin", "k_lin", "v_lin"}
    | {"query_proj", "key_proj", "value_proj", "c_attn", "query_key_value", "qkv_proj", "qkv", "Wqkv"}
)
# Not out_proj, which PEFT refuses to load on these models.
_MIXER_INPUTS = frozenset({"in_proj", "x_proj"})
MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
# An expert that no token of a batch is sent to has no gradient, and a router that trains moves tokens between experts.
_EXPERT_OR_ROUTER = re.compile(r"\.(experts|router|gate)(\.|$)")


def attention_inputs(backbone: Any) -> list[str]:
    """The names of attention's query, key and value projections, and of the layers that stand for them in a Mamba."""
    names = {_name(path) for path, module in backbone.named_modules() if is_linear(module)}
    mixers = _MIXER_INPUTS if backbone.config.model_type in MAMBAS else frozenset()
    return sorted(names & (_ATTENTION_INPUTS | mixers))


def layers_of_blocks(backbone: Any, blocks: Sequence[nn.Module]) -> list[str]:
    """The linear layers of the `blocks`, by name, or by path where another layer has the same name.

    Left out are the output layer, a mixture's experts and routers, and the layers of a state-space mixer other than its
    `attention_inputs`, whose weights its kernels read without calling the layer.
    """
    wanted = {module for block in blocks for module in block.modules()} - {backbone.get_output_embeddings()}
    wanted -= {layer for mixer in backbone.modules() if hasattr(mixer, "A_log") for layer in mixer.modules()}
    layers = {path: module for path, module in backbone.named_modules() if is_linear(module)}
    paths = {path for path, layer in layers.items() if layer in wanted and not _EXPERT_OR_ROUTER.search(path)}
    usual = set(attention_inputs(backbone))
    ambiguous = {_name(path) for path in layers.keys() - paths} - usual
    return sorted(usual | {path if _name(path) in ambiguous else _name(path) for path in paths})


def _name(path: str) -> str:
    return path.rpartition(".")[2]
