"""`method=olora`: O-LoRA (Wang et al. 2023), a new adapter for each task, kept orthogonal to the earlier ones."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from perdure.extending import (
    Context,
    Method,
    Need,
    Term,
    check_range,
)
from perdure.lora import lora_layers


@dataclass(eq=False)
class OrthogonalLoRA(Method):
    """Adds λ·Σ |A′·Aᵀ|ᵖ over all entries and layers, where A′ holds the rows of every earlier task's A.

    The earlier adapters are frozen and stay active.

    Args:
        strength: λ.
        power: p. The paper writes 2. Its authors' code, which gave the published figures and their λ of 0.5, has 1.
    """

    needs: ClassVar[Need] = Need.LORA | Need.TASK_BOUNDARIES
    saved_attributes: ClassVar[tuple[str, ...]] = ("ranks",)
    regulariser: ClassVar[bool] = True
    replaces_weights: ClassVar[bool] = True
    after_first_task: ClassVar[tuple[str, ...]] = ("strength", "power")
    strength: float = 0.05
    power: float = 1.0

    def __post_init__(self) -> None:
        check_range("method.strength", self.strength, at_least=0)
        check_range("method.power", self.power, at_least=1)
        self.ranks: dict[str, int] = {}  # that each adapter starts with, whatever the last one grew to

    def begin_task(self, context: Context) -> None:
        for path, layer in lora_layers(context.network).items():
            rank = self.ranks.setdefault(path, layer.rank)
            if context.task_index:
                layer.keep(rank)

    def loss_terms(self, context: Context, batch: object) -> dict[str, Term]:
        overlaps = [
            (layer.kept_A @ layer.lora_A.T).abs().pow(self.power).sum()
            for layer in lora_layers(context.network).values()
            if layer.kept_A is not None
        ]
        return {"penalty": self.strength * torch.stack(overlaps).sum() if overlaps else torch.zeros(())}

    def state_size(self, context: Context) -> int:
        layers = lora_layers(context.network).values()
        return sum(kept.nbytes for layer in layers for kept in (layer.kept_A, layer.kept_B) if kept is not None)
