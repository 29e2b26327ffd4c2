"""Low-rank adapters in plain PyTorch."""

from perdure.lora.inject import ParameterCounts, count_parameters, inject, lora_layers
from perdure.lora.layer import LoRALayer

__all__ = ["LoRALayer", "ParameterCounts", "count_parameters", "inject", "lora_layers"]
