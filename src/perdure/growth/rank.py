"""`growth=rank`: LoRA layers gain ranks."""

from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from perdure.growth.callback import PlateauGrowth, RunFacts
from perdure.lora import LoRALayer, lora_layers
from perdure.system.errors import InputError, check_range
from perdure.system.warning_log import warn


@dataclass(eq=False)
class RankGrowth(PlateauGrowth):
    """Adds ranks to every LoRA layer when the validation loss stops improving.

    Args:
        patience: Validations in a row without an improvement that make a plateau.
        min_delta: The least fall in the loss that counts as an improvement.
        cooldown: Validations after a growth that are not counted.
        max_events: The most growths in the whole run.
        max_events_per_task: The most in one task.
        max_parameters: No growth takes the whole model past this.
        min_steps_left: No growth comes later than this in a task.
        amount: The ranks that are added each time.
        every: Grow each time a task has had this many more steps, in place of on a plateau.
        trial: Undo a growth that does not pay on validation data. It and the next five work only in a run, where it
            is on by default at a plateau under `si` or `method.space=factors`, if there are several tasks.
        trial_steps: In each of a trial's two fits. By default `patience` validations' worth, and at least 100.
        min_gain: What a trial must gain. By default 0.01, or `min_delta` if that is less.
        place: "evidence", or "fixed". By default "evidence" with a trial.
        start: New directions start along the "gradient", or at "random". By default the first with a trial.
        freeze: Whether what grew is frozen after its task. By default it is not.
    """

    kind: ClassVar[str] = "rank"
    amount: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("growth.amount", self.amount, at_least=1)

    def check(self, network: nn.Module) -> None:
        if not lora_layers(network):
            raise InputError("growth=rank cannot work with adapter=none, or any other but LoRA. Use growth=none.")
        if not _training(network):
            warn("growth=rank has no effect here, as no LoRA layer trains.")
            self.max_events = 0

    def _can_cause_forgetting(self, run: RunFacts) -> bool:
        return run.leaves_new_ranks_free

    def enlarge(self, network: nn.Module, place: str | None = None) -> None:
        for path, layer in _training(network).items():
            if place in (None, path):
                layer.grow(self.amount)

    def places(self, network: nn.Module) -> list[str]:
        layers = _training(network)
        with_room = [path for path, layer in layers.items() if layer.rank < min(layer.in_features, layer.out_features)]
        return with_room if with_room and self.by_evidence else list(layers)


def _training(network: nn.Module) -> dict[str, LoRALayer]:
    return {path: layer for path, layer in lora_layers(network).items() if layer.trains}
