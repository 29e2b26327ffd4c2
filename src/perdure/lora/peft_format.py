"""LoRA layers as the two files of a PEFT adapter."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from perdure.lora.inject import lora_layers

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


class Update(NamedTuple):
    """Δ = scale·b·a, with a [rank, in] and b [out, rank]."""

    a: Tensor
    b: Tensor
    scale: float


def peft_adapter(model: nn.Module, base_name: str | None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """`peft_files` for the LoRA layers of `model`."""
    layers = lora_layers(model)
    updates = {path: Update(*layer.factors(), layer.scale) for path, layer in layers.items()}
    dropout = max(layer.dropout for layer in layers.values())
    kernels = {path: layer.kernel for path, layer in layers.items() if layer.kernel}
    return peft_files(updates, base_name, dropout, any(layer.transposed for layer in layers.values()), kernels)


def peft_files(
    updates: Mapping[str, Update],
    base_name: str | None,
    dropout: float = 0.0,
    transposed: bool = False,
    kernels: Mapping[str, tuple[int, ...]] | None = None,
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of `CONFIG_FILE` and `WEIGHTS_FILE`.

    Alpha is written as scale × rank, which is right after rank growth and for rank-stabilised scaling too.
    `kernels` has each convolution's [channels, height, width]: PEFT keeps its factors as two convolutions.
    """
    ranks = {path: len(update.a) for path, update in updates.items()}
    alphas = {path: update.scale * ranks[path] for path, update in updates.items()}
    rank = Counter(ranks.values()).most_common(1)[0][0]
    alpha = Counter(alphas.values()).most_common(1)[0][0]
    config = {
        "peft_type": "LORA",
        "task_type": None,
        "base_model_name_or_path": base_name,
        "inference_mode": True,
        "target_modules": list(updates),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {path: value for path, value in ranks.items() if value != rank},
        "alpha_pattern": {path: value for path, value in alphas.items() if value != alpha},
        "use_rslora": False,
        "lora_dropout": dropout,
        "fan_in_fan_out": transposed,
        "bias": "none",
    }
    tensors = {}
    for path, (a, b, _) in updates.items():
        if kernels and path in kernels:
            a, b = a.reshape(len(a), *kernels[path]), b[..., None, None]
        tensors[f"base_model.model.{path}.lora_A.weight"] = a.detach()
        tensors[f"base_model.model.{path}.lora_B.weight"] = b.detach()
    return config, tensors
