"""`model=mlp`: a multilayer perceptron on rows of numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import ClassVar

from torch import Tensor, nn

from perdure.errors import InputError, check_range
from perdure.models.network import DataShape, Model, Network, Pretraining


class Perceptron(nn.Module):
    def __init__(self, sizes: list[int], ends_in_output: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(sizes))
        self.ends_in_output = ends_in_output

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers, start=1):
            x = layer(x)
            if index < len(self.layers) or not self.ends_in_output:
                x = x.relu()
        return x


class MLPNetwork(Network):
    backbone: Perceptron

    def __init__(self, sizes: list[int], has_output: bool, mean: float, std: float) -> None:
        super().__init__(Perceptron(sizes, has_output), sizes[-1])
        self.has_output = has_output
        self.mean, self.std = mean, std

    def features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self.backbone((inputs["x"] - self.mean) / self.std)

    def output_layer(self) -> nn.Module | None:
        return self.backbone.layers[-1] if self.has_output else None

    def default_targets(self) -> list[str]:
        return ["layers.*"]


@dataclass
class MLP(Model):
    reads_flat_rows: ClassVar[bool] = True
    hidden: list[int] = field(default_factory=lambda: [256, 256])
    input_mean: float = 0.0
    input_std: float = 1.0
    pretrain_steps: int = 0
    pretrain_lr: float = 1e-3
    pretrain_batch_size: int = 64

    def __post_init__(self) -> None:
        for width in self.hidden:
            check_range("model.hidden", width, at_least=1)
        check_range("model.input_mean", self.input_mean)
        check_range("model.input_std", self.input_std, above=0)
        check_range("model.pretrain_steps", self.pretrain_steps, at_least=0)
        check_range("model.pretrain_lr", self.pretrain_lr, above=0)
        check_range("model.pretrain_batch_size", self.pretrain_batch_size, at_least=1)

    def build(self, shape: DataShape, weights: bool = True) -> Network:
        if shape.features is None:
            raise InputError("model=mlp reads numbers or images, but this benchmark holds text. Use model=hf.")
        output = [] if shape.shared_outputs is None else [shape.shared_outputs]
        if not self.hidden and not output:
            raise InputError("model.hidden=[] leaves no layer under the heads. Give at least one width.")
        return MLPNetwork([shape.features, *self.hidden, *output], bool(output), self.input_mean, self.input_std)

    def pretraining(self) -> Pretraining | None:
        if not self.pretrain_steps:
            return None
        return Pretraining(self.pretrain_steps, self.pretrain_lr, self.pretrain_batch_size)
