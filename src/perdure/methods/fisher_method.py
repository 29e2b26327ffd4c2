"""What the EWC family shares: its settings, and measuring the Fisher on batches."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor, nn

from perdure.extending import (
    Change,
    Context,
    InputError,
    MemoryNeeds,
    Method,
    QuadraticPenalty,
    RunError,
    RunTraits,
    Term,
    check_choice,
    check_range,
    measure_fisher,
)
from perdure.lora import lora_layers


@dataclass(eq=False)
class FisherMethod(Method):
    regulariser = True
    term_per_task: ClassVar[bool] = False
    strength: float = 100.0
    space: str = "kronecker"
    labels: str = "sampled"
    directions: int = 16
    curvature: str = field(default="labels", kw_only=True)

    def __post_init__(self) -> None:
        check_choice("method.space", self.space, ("kronecker", "product", "factors"))
        check_choice("method.labels", self.labels, ("sampled", "observed"))
        check_choice("method.curvature", self.curvature, ("labels", "features"))
        check_range("method.strength", self.strength, at_least=0)
        check_range("method.directions", self.directions, at_least=1)
        self.elastic = QuadraticPenalty(self.space, self.term_per_task)

    def check(self, network: nn.Module) -> None:
        if self.space == "product" and not lora_layers(network):
            raise InputError("method.space=product needs LoRA. Use method.space=kronecker, or factors for a diagonal.")
        if self.curvature == "features" and getattr(network, "generative", False):
            raise InputError(
                "method.curvature=features guards what a head reads, and this model answers in words. "
                "Use method.curvature=labels, or model.head=linear."
            )

    def loss_terms(self, context: Context, batch: object) -> dict[str, Term]:
        return {"penalty": self.elastic.value(context.network, self.strength)}

    def transform_gradients(self, context: Context) -> None:
        self.elastic.limit_step(context, self.strength)

    def after_growth(self, context: Context, change: Change) -> None:
        self.elastic.follow_growth(context.network, change)

    def _measure(self, context: Context, batches: Iterable[object]) -> dict[str, Tensor]:
        return measure_fisher(context, batches, self.space, self.labels == "sampled", self.curvature)

    def _consolidate(self, context: Context, sums: Mapping[str, Tensor], gamma: float) -> None:
        self.elastic.consolidate(context.network, checked_fisher(sums, context), gamma, self.directions)

    @property
    def penalty_space(self) -> str:
        return self.space

    def memory_needs(self, network: nn.Module, tasks: int) -> MemoryNeeds:
        return MemoryNeeds(state=self.elastic.planned_bytes(network, tasks), fisher_pass=True)

    def unused_settings(self, run: RunTraits) -> dict[str, str]:
        unused = {}
        if self.space != "kronecker":
            unused["method.directions"] = "it is for method.space=kronecker"
        if self.curvature == "features":
            unused["method.labels"] = "method.curvature=features needs no labels"
        return unused

    def artifacts(self) -> dict[str, dict[str, Tensor]]:
        return {"fisher": self.elastic.fisher}

    def state_dict(self) -> dict[str, object]:
        return {"space": self.space, "terms": self.elastic.stored_terms()} | super().state_dict()

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        if state_dict["space"] != self.space:
            raise InputError(f"The saved Fisher is for method.space={state_dict['space']}, not {self.space}.")
        super().load_state_dict(state_dict)
        self.elastic.load_terms(state_dict["terms"])


def checked_fisher(sums: Mapping[str, Tensor], context: Context) -> Mapping[str, Tensor]:
    """The sums of a pass over the task. Without any, training would go on with nothing to protect that task."""
    if not sums:
        raise RunError(
            f"The Fisher of '{context.task_name}' is not finite on any batch, so nothing could protect that task. "
            "Lower optimizer.lr, keep the guard on, and check the task's rows."
        )
    return sums
