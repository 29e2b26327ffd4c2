"""`growth=width`: every hidden layer, or every expert, gains units."""

from dataclasses import dataclass
from typing import ClassVar

from perdure.errors import InputError, check_range
from perdure.growth import structure, wider
from perdure.growth.callback import PlateauGrowth
from perdure.growth.change import Change
from perdure.models.network import Network


@dataclass(eq=False)
class WidthGrowth(PlateauGrowth):
    kind: ClassVar[str] = "width"
    reshapes: ClassVar[bool] = True
    amount: int = 32
    inherit: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("growth.amount", self.amount, at_least=2)
        check_range("growth.inherit", self.inherit, at_least=0)
        if self.amount % 2:
            raise InputError(f"growth.amount={self.amount} must be even: new units come in pairs that cancel.")

    def check(self, network: Network) -> None:
        if not network.hidden_layers():
            raise InputError(
                "growth=width needs model=moe, or model=mlp with a hidden layer. Use growth=depth or growth=rank."
            )

    def parameters_added(self, network: Network) -> int:
        return wider.parameters_added(network, self.amount)

    def enlarge(self, network: Network) -> Change:
        change = structure.apply(network, {"kind": "width", "units": self.amount})
        change.inherit = self.inherit
        return change
