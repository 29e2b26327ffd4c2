"""LoRA layers as the two files of a PEFT adapter."""

from collections import Counter
from typing import Any

from torch import Tensor, nn

from perdure.lora.inject import lora_layers

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


def peft_adapter(model: nn.Module, base_name: str | None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of `CONFIG_FILE` and `WEIGHTS_FILE` for the LoRA layers of `model`.

    Alpha is written as scale × rank, which is right after rank growth and for rank-stabilised scaling too.
    """
    layers = lora_layers(model)
    factors = {path: layer.factors() for path, layer in layers.items()}
    ranks = {path: len(a) for path, (a, _) in factors.items()}
    alphas = {path: layer.scale * ranks[path] for path, layer in layers.items()}
    rank = Counter(ranks.values()).most_common(1)[0][0]
    alpha = Counter(alphas.values()).most_common(1)[0][0]
    config = {
        "peft_type": "LORA",
        "task_type": None,
        "base_model_name_or_path": base_name,
        "inference_mode": True,
        "target_modules": list(layers),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {path: value for path, value in ranks.items() if value != rank},
        "alpha_pattern": {path: value for path, value in alphas.items() if value != alpha},
        "use_rslora": False,
        "lora_dropout": max(layer.dropout for layer in layers.values()),
        "fan_in_fan_out": any(layer.transposed for layer in layers.values()),
        "bias": "none",
    }
    tensors = {}
    for path, (a, b) in factors.items():
        tensors[f"base_model.model.{path}.lora_A.weight"] = a.detach()
        tensors[f"base_model.model.{path}.lora_B.weight"] = b.detach()
    return config, tensors
