"""`growth=rank`: every LoRA layer gains ranks."""

from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from perdure.errors import InputError, check_range
from perdure.growth.callback import PlateauGrowth
from perdure.lora import lora_layers


@dataclass(eq=False)
class RankGrowth(PlateauGrowth):
    kind: ClassVar[str] = "rank"
    amount: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("growth.amount", self.amount, at_least=1)

    def check(self, network: nn.Module) -> None:
        if not lora_layers(network):
            raise InputError("growth=rank cannot work with adapter=none. Use adapter=lora, or growth=none.")

    def enlarge(self, network: nn.Module) -> None:
        for layer in lora_layers(network).values():
            layer.grow(self.amount)
