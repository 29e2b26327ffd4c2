"""`growth=depth`: the model gains a layer or a block."""

from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from perdure.errors import InputError, check_choice, check_range
from perdure.growth import deeper, structure
from perdure.growth.callback import PlateauGrowth
from perdure.growth.change import Change
from perdure.growth.own_modules import as_network
from perdure.lora import lora_layers


@dataclass(eq=False)
class DepthGrowth(PlateauGrowth):
    kind: ClassVar[str] = "depth"
    reshapes: ClassVar[bool] = True
    init: str = "identity"
    train: str = "whole"
    inherit: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("growth.init", self.init, ("identity", "clone"))
        check_choice("growth.train", self.train, ("whole", "lora"))
        check_range("growth.inherit", self.inherit, at_least=0)

    def check(self, network: nn.Module) -> None:
        deeper.check(as_network(network), self.init == "clone")
        if self.train == "lora" and not lora_layers(network):
            raise InputError("growth.train=lora cannot work with adapter=none. Use growth.train=whole.")

    def parameters_added(self, network: nn.Module) -> int:
        return deeper.parameters_added(as_network(network), self.train == "lora")

    def enlarge(self, network: nn.Module) -> Change:
        change = structure.apply(
            network, {"kind": "depth", "clone": self.init == "clone", "lora": self.train == "lora"}
        )
        change.inherit = self.inherit
        return change
