"""The `adapter` config group: which weights of the model train."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from perdure.errors import InputError
from perdure.lora.inject import inject
from perdure.lora.layer import check_settings


class Adapter(ABC):
    @abstractmethod
    def apply(self, backbone: nn.Module, default_targets: Sequence[str]) -> None:
        """Change `backbone` so that exactly the weights that should train require gradients."""


@dataclass
class LoRA(Adapter):
    rank: int = 8
    alpha: float = 16.0
    dropout: float = 0.0
    rslora: bool = False
    targets: Any = None  # a string or a list of strings, a union that OmegaConf cannot express

    def __post_init__(self) -> None:
        check_settings(self.rank, self.alpha, self.dropout)
        if isinstance(self.targets, dict):
            raise InputError("adapter.targets must be a name or a list of names, such as [query,value].")
        if self.targets is not None:
            self.targets = list(map(str, self.targets if isinstance(self.targets, list) else [self.targets]))

    def apply(self, backbone: nn.Module, default_targets: Sequence[str]) -> None:
        if self.targets is None and not default_targets:
            raise InputError("No default LoRA targets are known for this model. Set adapter.targets.")
        targets = default_targets if self.targets is None else self.targets
        inject(backbone, targets, self.rank, self.alpha, self.dropout, self.rslora)


@dataclass
class NoAdapter(Adapter):
    def apply(self, backbone: nn.Module, default_targets: Sequence[str]) -> None:
        backbone.requires_grad_(True)
