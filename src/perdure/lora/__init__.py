"""Low-rank adapters in plain PyTorch."""

from perdure.lora.inject import ParameterCounts, count_parameters, inject, lora_layers
from perdure.lora.layer import LoRALayer
from perdure.lora.named import Adapters

__all__ = ["Adapters", "LoRALayer", "ParameterCounts", "count_parameters", "inject", "lora_layers"]
