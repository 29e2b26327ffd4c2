"""`growth=rank`: every LoRA layer gains ranks."""

from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from perdure.errors import InputError, check_range
from perdure.growth.callback import PlateauGrowth
from perdure.lora import LoRALayer, lora_layers
from perdure.warning_log import warn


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

    def parameters_added(self, network: nn.Module) -> int:
        return self.amount * sum(layer.in_features + layer.out_features for layer in _training(network))

    def enlarge(self, network: nn.Module) -> None:
        for layer in _training(network):
            layer.grow(self.amount)


def _training(network: nn.Module) -> list[LoRALayer]:
    return [layer for layer in lora_layers(network).values() if layer.trains]
