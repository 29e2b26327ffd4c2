"""`growth=width`: hidden layers, or all experts, gain units."""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import nn

from perdure.growth import structure
from perdure.growth.callback import PlateauGrowth
from perdure.growth.change import Change
from perdure.growth.own_modules import as_network
from perdure.system.errors import InputError, check_range

_ALL_LAYERS = "backbone"


@dataclass(eq=False)
class WidthGrowth(PlateauGrowth):
    """Adds units to every hidden layer or expert when the validation loss stops improving (Chen et al. 2016).

    Args:
        patience: Validations in a row without an improvement that make a plateau.
        min_delta: The least fall in the loss that counts as an improvement.
        cooldown: Validations after a growth that are not counted.
        max_events: The most growths in the whole run.
        max_events_per_task: The most in one task.
        max_parameters: No growth takes the whole model past this.
        min_steps_left: No growth comes later than this in a task.
        amount: The units that are added each time. It must be even.
        inherit: Multiplies the Fisher that the new weights inherit. With 0 they are free.
        every: Grow each time a task has had this many more steps, in place of on a plateau.
        trial: Undo a growth that does not pay on validation data. It and the next five work only in a run, where it
            is on by default at a plateau, if there are several tasks.
        trial_steps: In each of a trial's two fits. By default `patience` validations' worth, and at least 100.
        min_gain: What a trial must gain. By default 0.01, or `min_delta` if that is less.
        place: "evidence", or "fixed". By default "evidence" with a trial, and on a timetable that replaces one.
        start: Along the "gradient", or "random", for new units. By default the first, where `place` is "evidence".
        freeze: Whether what grew is frozen after its task. By default it is not.
    """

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

    def check(self, network: nn.Module) -> None:
        own = as_network(network)
        if not own.hidden_layers():
            raise InputError(
                "growth=width needs model=moe, model=mlp with a hidden layer, or under fit_task two linear layers "
                "in an nn.Sequential. Use growth=depth or growth=rank."
            )
        if not own.heads.are_linear:
            raise InputError("growth=width widens the heads, so it needs head=linear, unaligned. Use growth=depth.")

    def places(self, network: nn.Module) -> list[str]:
        own = as_network(network)
        return [_ALL_LAYERS] if own.has_one_width else [producers[0] for producers, _ in own.hidden_layers()]

    def enlarge(self, network: nn.Module, place: str | None = None) -> Change:
        layer = None if place == _ALL_LAYERS else place
        step = {"kind": "width", "units": self.amount, "layer": layer, "fresh": self.along_gradient}
        return replace(structure.apply(network, step), inherit=self.inherit)
