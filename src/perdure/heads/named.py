"""The heads of one model, by name."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from perdure.heads.base import Head, LinearHead


class NamedHeads(nn.ModuleList):
    """Their tensors are named by position, as a task's name may be any text."""

    def __init__(self) -> None:
        super().__init__()
        self.kind: Head = LinearHead()
        self.with_bias = True
        #: How many outputs each has, in the order of their positions.
        self.sizes: dict[str, int] = {}

    @property
    def are_linear(self) -> bool:
        return type(self.kind) is LinearHead

    def named(self, name: str) -> nn.Module:
        return self[list(self.sizes).index(name)]

    def forward(self, features: Tensor, names: Sequence[str]) -> Tensor:
        """The outputs of the named heads, side by side."""
        by_name = dict(zip(self.sizes, self, strict=True))
        return torch.cat([by_name[name](features) for name in names], dim=-1)

    def add(self, name: str, width: int, outputs: int, device: torch.device) -> None:
        self.append(self.kind.build(width, outputs, self.with_bias).to(device))
        self.sizes[name] = outputs

    @torch.no_grad()
    def widen(self, name: str, width: int, outputs: int, device: torch.device) -> None:
        """Give a head, which is added if need be, this many outputs. A linear head's new ones start at zero."""
        old = self.named(name).state_dict() if name in self.sizes else {}
        if name not in self.sizes:
            self.add(name, width, outputs, device)
        head = self.kind.build(width, outputs, self.with_bias).to(device)
        for key, tensor in head.state_dict().items():
            if self.are_linear:
                tensor.zero_()
            if key in old:
                tensor[tuple(map(slice, old[key].shape))] = old[key]
        self[list(self.sizes).index(name)], self.sizes[name] = head, outputs

    def train_only(self, names: Sequence[str]) -> None:
        """Freeze every other head, so that neither weight decay nor a penalty moves it."""
        for name, head in zip(self.sizes, self, strict=True):
            head.requires_grad_(name in names)
