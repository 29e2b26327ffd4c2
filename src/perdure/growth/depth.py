"""`growth=depth`: the model gains a layer or a block."""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import nn

from perdure.growth import deeper, structure
from perdure.growth.callback import PlateauGrowth, RunFacts
from perdure.growth.change import Change
from perdure.growth.own_modules import as_network
from perdure.lora import lora_layers
from perdure.system.errors import InputError, check_choice, check_range


@dataclass(eq=False)
class DepthGrowth(PlateauGrowth):
    """Adds a layer or a block when the validation loss stops improving (Chen et al. 2016).

    Args:
        patience: Validations in a row without an improvement that make a plateau.
        min_delta: The least fall in the loss that counts as an improvement.
        cooldown: Validations after a growth that are not counted.
        max_events: The most growths in the whole run.
        max_events_per_task: The most in one task.
        max_parameters: No growth takes the whole model past this.
        min_steps_left: No growth comes later than this in a task.
        init: "identity", which leaves the outputs as they are; or "clone", a plain copy of the last block.
        train: "whole"; or "lora", for a frozen block under a LoRA of its own. By default "whole", but "lora" in
            a run with LoRA whose method has no penalty for new weights.
        inherit: Multiplies the Fisher that the new weights inherit. With 0 they are free.
        every: Grow each time a task has had this many more steps, in place of on a plateau.
        trial: Undo a growth that does not pay on validation data. It and the next five work only in a run, where it
            is on by default at a plateau, if there are several tasks.
        trial_steps: In each of a trial's two fits. By default `patience` validations' worth, and at least 100.
        min_gain: What a trial must gain. By default 0.01, or `min_delta` if that is less.
        place: "evidence", or "fixed". By default "evidence" with a trial, and on a timetable that replaces one.
        start: Along the "gradient", or "random", for new directions. By default the first, where `place` is "evidence".
        freeze: Whether what grew is frozen after its task. By default it is, where `place` is "evidence".
    """

    kind: ClassVar[str] = "depth"
    reshapes: ClassVar[bool] = True
    takes_one_place: ClassVar[bool] = True
    frozen_by_default: ClassVar[bool] = True
    init: str = "identity"
    train: str | None = None
    inherit: float = 1.0

    def __post_init__(self) -> None:
        self.under_lora = self.train == "lora"
        super().__post_init__()
        check_choice("growth.init", self.init, ("identity", "clone"))
        check_choice("growth.train", self.train or "whole", ("whole", "lora"))
        check_range("growth.inherit", self.inherit, at_least=0)
        if self.init == "clone" and (self.place == "evidence" or self.start == "gradient"):
            raise InputError(
                "growth.init=clone changes the outputs, so no survey can compare places or find directions for it. "
                "Use growth.init=identity, or leave growth.place and growth.start unset."
            )

    def enter_run(self, network: nn.Module, run: RunFacts) -> None:
        # A whole layer that no penalty holds fits the new task at the cost of the earlier ones, which no trial sees.
        if self.train is None and self._is_careful_in(run):
            self.under_lora = bool(lora_layers(network)) and not run.anchors_new_weights
        super().enter_run(network, run)

    def _choose_defaults(self, careful: bool) -> None:
        super()._choose_defaults(careful)
        self.by_evidence &= self.init != "clone"
        self.along_gradient &= self.init != "clone" and self.under_lora  # a whole layer has every direction

    def check(self, network: nn.Module) -> None:
        deeper.check(as_network(network), self.init == "clone")
        if self.train == "lora" and not lora_layers(network):
            raise InputError(
                "growth.train=lora cannot work with adapter=none, or any other but LoRA. Use growth.train=whole."
            )

    def places(self, network: nn.Module) -> list[str]:
        return deeper.places(as_network(network))

    def enlarge(self, network: nn.Module, place: str | None = None) -> Change:
        step = {"kind": "depth", "clone": self.init == "clone", "lora": self.under_lora, "place": place}
        return replace(structure.apply(network, step), inherit=self.inherit)
