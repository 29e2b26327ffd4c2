"""What `separate` and `merge` share: every task trains the run's first weights, and what it ends with is kept."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from perdure.extending import Context, ImmutableState, Method, Need, QuadraticPenalty, measure_fisher
from perdure.methods.fisher_method import checked_fisher


@dataclass(eq=False)
class PerTask(Method):
    needs = Need.TASK_BOUNDARIES
    saved_attributes = ("first", "learned")
    replaces_weights = True
    keeps_architecture = True

    def __post_init__(self) -> None:
        self.first: dict[str, Tensor] = {}
        self.learned: dict[str, dict[str, Tensor]] = {}

    def begin_task(self, context: Context) -> None:
        self.first = self.first or _settled(context.trained_weights(with_task_heads=False))
        context.replace_weights(self.first)

    def end_task(self, context: Context) -> None:
        self.learned[context.task_name] = _settled(context.trained_weights(with_task_heads=False))

    def move_to(self, device: torch.device) -> None:
        pass  # the stored weights stay in main memory


def task_fisher(context: Context) -> dict[str, Tensor]:
    """The Kronecker Fisher of the task that has just been fitted, from a pass over it."""
    sums, penalty = measure_fisher(context, context.task_batches(), "kronecker", sampled=True), QuadraticPenalty()
    penalty.consolidate(context.network, checked_fisher(sums, context), gamma=1.0)
    return dict(_settled(penalty.fisher))


def _settled(tensors: Mapping[str, Tensor]) -> ImmutableState:
    return ImmutableState({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()})
