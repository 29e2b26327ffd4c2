"""`growth=rank`: LoRA layers gain ranks."""

from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from perdure.growth.callback import GrowthStep, PlateauGrowth, RunFacts
from perdure.lora import LoRALayer, lora_layers
from perdure.system.errors import InputError, check_range
from perdure.system.warning_log import warn

_USUAL_RANKS = 4
#: What trials choose from, where ranks stay for good.
_RANKS_TO_TRY = (8, 32)
#: What they choose from for a loan. More ranks act like a higher learning rate, so the larger is not always better.
_RANKS_TO_LEND = (16, 48)
_SMALLER_LOANS = (8, 4, 2, 1)  # for where `max_parameters` allows neither


@dataclass(eq=False)
class RankGrowth(PlateauGrowth):
    """Adds ranks to the LoRA layers where a task needs more room.

    In a run, a task is lent many ranks at its start, and later each layer gives back those that it does not need.

    Args:
        patience: Wait for a plateau of this many validations in a row without an improvement; 2 if only `min_delta` is
            set. With neither, a run looks ahead at each task's start, and a Trainer of your own waits for a plateau.
        min_delta: The least fall in the loss that counts as an improvement; 0.01 if only `patience` is set.
        cooldown: Validations after a plateau that are not counted.
        max_events: The most growths in the whole run. Unset, 10 if no trial can decline them.
        max_events_per_task: The most in one task.
        max_parameters: No growth takes the whole model past this.
        min_steps_left: No growth comes later than this in a task.
        amount: The ranks that each layer gains at a time. Unset, trials choose, and without them it is 4.
        every: Grow on a timetable, each time a task has had this many more steps.
        trial: Whether short fits that are undone choose the growth, which only a run can do. Unset, they do unless you
            ask for a plateau or a timetable and the growth cannot cause forgetting.
    """

    kind: ClassVar[str] = "rank"
    amount: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("growth.amount", self.amount, at_least=1)

    def check(self, network: nn.Module) -> None:
        if not lora_layers(network):
            raise InputError("growth=rank cannot work with adapter=none, or any other but LoRA. Use growth=none.")
        if not training_layers(network):
            warn("growth=rank has no effect here, as no LoRA layer trains.")
            self.max_events = 0

    def _can_cause_forgetting(self, run: RunFacts) -> bool:
        return run.leaves_new_ranks_free

    def start_task(self, tasks: int = 1, is_first: bool = False) -> None:
        super().start_task(tasks, is_first)
        # Ranks that the method may not reach would win every trial, by escaping what protects the earlier tasks.
        if (run := self._run) and not (is_first or run.may_refactor_updates or run.renews_adapter):
            self.pending = False

    @property
    def lends(self) -> bool:
        return self.timing.is_due_at_start and self._run is not None and self._run.may_refactor_updates

    def lent_parameters(self, network: nn.Module) -> int:
        ranks = (self.amount or max(_RANKS_TO_LEND)) if self.lends else 0
        return ranks * sum(map(size_of_a_rank, training_layers(network).values()))

    def usual_step(self, network: nn.Module) -> GrowthStep:
        return GrowthStep(amount=self.amount or _USUAL_RANKS)

    def steps_to_try(self, network: nn.Module) -> list[list[GrowthStep]]:
        if not training_layers(network):  # the method has frozen them all
            return []
        if self.amount:
            return [[self.usual_step(network)]]
        if not self.lends:
            return [[GrowthStep(amount=ranks)] for ranks in _RANKS_TO_TRY]
        usual, smaller = ([GrowthStep(amount=ranks) for ranks in own] for own in (_RANKS_TO_LEND, _SMALLER_LOANS))
        return [[step] for step in self.within_the_limit(network, usual) or self.within_the_limit(network, smaller)[:1]]

    def enlarge(self, network: nn.Module, step: GrowthStep) -> None:
        for layer in training_layers(network).values():
            layer.grow(step.amount)


def training_layers(network: nn.Module) -> dict[str, LoRALayer]:
    return {path: layer for path, layer in lora_layers(network).items() if layer.trains}


def size_of_a_rank(layer: LoRALayer) -> int:
    """In parameters: a row of A and a column of B."""
    return layer.in_features + layer.out_features
