"""A backbone with named heads, and the interface of the `model` config group."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


class Network(nn.Module, ABC):
    """`backbone` turns inputs into `width` features, and linear heads turn those into outputs."""

    #: Where the frozen base comes from: a hub id or a folder. None if the run makes it, and so must store it.
    source: str | None = None
    #: A Hugging Face tokenizer and its limit, for a network that reads text.
    tokenizer: Any = None
    max_length: int | None = None
    #: Whether the backbone ends in the one output layer that all tasks share, so that no head is added.
    has_output = False

    def __init__(self, backbone: nn.Module, width: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.width = width
        self.heads = nn.ModuleList()
        self.head_names: list[str] = []

    @abstractmethod
    def features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """[examples, width]"""

    @abstractmethod
    def default_targets(self) -> list[str]:
        """The layers that LoRA adapts when the user names none."""

    def forward(self, inputs: Mapping[str, Tensor], heads: Sequence[str] = ()) -> Tensor:
        """The outputs of the named heads, side by side."""
        features = self.features(inputs)
        if self.has_output:
            return features
        return torch.cat([self.head(name)(features) for name in heads], dim=-1)

    def head(self, name: str) -> nn.Module:
        return self.heads[self.head_names.index(name)]

    def add_head(self, name: str, outputs: int) -> None:
        """Add a head, unless it is there already."""
        if not self.has_output and name not in self.head_names:
            self.heads.append(nn.Linear(self.width, outputs).to(next(self.parameters()).device))
            self.head_names.append(name)

    def train_heads(self, names: Sequence[str]) -> None:
        """Freeze every other head, so that neither weight decay nor a penalty moves it."""
        for name, head in zip(self.head_names, self.heads, strict=True):
            head.requires_grad_(name in names)


@dataclass(frozen=True)
class DataShape:
    """What a model must know of the data to be built."""

    features: int | None  # numbers in a row, or None for text
    shared_outputs: int | None  # the size of the one head that all tasks share, if they do


@dataclass(frozen=True)
class Pretraining:
    """How a base is trained, by Adam on the benchmark's pretraining data, before it is frozen."""

    steps: int
    lr: float
    batch_size: int


class Model(ABC):
    @abstractmethod
    def build(self, shape: DataShape, weights: bool = True) -> Network:
        """The network. Without `weights` only its structure is wanted, so a large one need not be loaded."""

    def pretraining(self) -> Pretraining | None:
        return None
