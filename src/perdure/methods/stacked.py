"""What the methods share that give each task a new LoRA adapter, on top of the frozen earlier ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from perdure.extending import Context, MemoryNeeds, Method, Need
from perdure.lora import LoRALayer, lora_layers


@dataclass(eq=False)
class StackedAdapters(Method):
    """The earlier adapters stay as factors. Folded into the base, they would need a copy of it, and no quantising."""

    needs = Need.LORA | Need.TASK_BOUNDARIES
    saved_attributes: ClassVar[tuple[str, ...]] = ("ranks",)
    replaces_weights = True

    def __post_init__(self) -> None:
        self.ranks: dict[str, int] = {}  # that each adapter starts with, whatever the last one grew to

    def begin_task(self, context: Context) -> None:
        for path, layer in lora_layers(context.network).items():
            rank = self.ranks.setdefault(path, layer.rank)
            if context.task_index:
                layer.keep(rank)

    def state_size(self, context: Context) -> int:
        layers = lora_layers(context.network).values()
        frozen = sum(kept.nbytes for layer in layers for kept in (layer.kept_A, layer.kept_B) if kept is not None)
        return frozen + super().state_size(context)

    def memory_needs(self, network: nn.Module, tasks: int) -> MemoryNeeds:
        needs = super().memory_needs(network, tasks)
        adapter = 4 * sum(layer.lora_A.numel() + layer.lora_B.numel() for layer in lora_layers(network).values())
        return MemoryNeeds(state=needs.state + (tasks - 1) * adapter + self._further_bytes(network))

    def _further_bytes(self, network: nn.Module) -> int:
        """The most that a subclass keeps beside the earlier adapters."""
        return 0


def penalty_on_update(layer: LoRALayer, slope: Callable[[Tensor], Tensor], degree: int) -> Tensor:
    """A penalty P on the entries of the new update ΔW = s·B·A, which keeps no [out, in] tensor for the backward pass.

    `slope` gives ∂P/∂ΔW from ΔW. P must be homogeneous of this `degree`, as then P = ⟨∂P/∂ΔW, ΔW⟩ / degree.
    """
    a, b = layer.lora_A, layer.lora_B
    with torch.no_grad():
        of_update = slope((layer.scale * b) @ a)
        of_a, of_b = layer.scale * (b.T @ of_update), layer.scale * (of_update @ a.T)
    # Each of the two sums is ⟨∂P/∂ΔW, ΔW⟩, and has P's gradient for its own factor.
    both = (a * of_a).sum() + (b * of_b).sum()
    return both.detach() / (2 * degree) + (both - both.detach())


def total(penalties: list[Tensor]) -> Tensor:
    """Zero while no layer has anything to protect."""
    return torch.stack(penalties).sum() if penalties else torch.zeros(())
