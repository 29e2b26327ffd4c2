"""What `separate` and `merge` share: every task trains the run's first weights, and what it ends with is kept."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from perdure.extending import (
    Context,
    ImmutableState,
    MemoryNeeds,
    Method,
    Need,
    QuadraticPenalty,
    measure_fisher,
)
from perdure.methods.fisher_method import checked_fisher


@dataclass(eq=False)
class WeightsPerTask(Method):
    """Keeps `first`, the weights that the run began with, and `learned`, those that each task ended with."""

    needs = Need.TASK_BOUNDARIES
    saved_attributes: ClassVar[tuple[str, ...]] = ("first", "learned")
    replaces_weights = True
    keeps_architecture = True

    def __post_init__(self) -> None:
        self.first: dict[str, Tensor] = {}
        self.learned: dict[str, dict[str, Tensor]] = {}

    def begin_task(self, context: Context) -> None:
        self.first = self.first or _set_aside(context.trained_weights(with_task_heads=False))
        context.replace_weights(self.first)

    def end_task(self, context: Context) -> None:
        self.learned[context.task_name] = _set_aside(context.trained_weights(with_task_heads=False))

    def memory_needs(self, network: nn.Module, tasks: int) -> MemoryNeeds:
        # An output layer that stands in for the heads is part of the backbone, and is kept with it.
        trained = [p for name, p in network.named_parameters() if p.requires_grad and not name.startswith("heads.")]
        return MemoryNeeds(set_aside=(1 + tasks) * 4 * sum(weight.numel() for weight in trained))

    def move_to(self, device: torch.device) -> None:
        pass  # the stored weights stay in main memory


def task_fisher(context: Context) -> dict[str, Tensor]:
    """The Kronecker Fisher of the task that has just been fitted, from a pass over it."""
    sums, penalty = measure_fisher(context, context.task_batches(), "kronecker", sampled=True), QuadraticPenalty()
    penalty.consolidate(context.network, checked_fisher(sums, context), gamma=1.0)
    return dict(_set_aside(penalty.fisher))


def _set_aside(tensors: Mapping[str, Tensor]) -> ImmutableState:
    return ImmutableState({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()})
