"""The `growth` config group: a callback that stops the fit on a plateau, and grows the model between fits."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, cast

from torch import nn

from perdure.errors import check_range
from perdure.growth.change import Change
from perdure.growth.plateau import Plateau
from perdure.training.context import Context
from perdure.training.validation import ValidationListener


class Growth(ValidationListener):
    """Parameters added inside a fit are silently left out of DDP. So the callback only ends the fit and sets
    `pending`; its owner then goes back to the best weights, calls `grow` and starts a new `Trainer`.
    """

    kind: ClassVar[str] = "none"
    #: Whether it changes the model itself, and not only its adapter.
    reshapes: ClassVar[bool] = False
    #: Whether the last validation found a plateau that the limits left no growth for.
    exhausted = False

    def check(self, network: nn.Module) -> None:
        """Raise InputError if this network cannot grow in this way.

        Args:
            network: The model with its adapter.
        """

    def start_task(self, tasks: int = 1) -> None:
        """A new task begins, whose losses are not compared with those of the last.

        Args:
            tasks: How many are trained at once.
        """

    def grow(self, network: nn.Module) -> Change | None:
        """Grow, leaving the outputs unchanged. None if parameters have only been extended.

        Args:
            network: It is changed in place.
        """
        return None


@dataclass(eq=False)
class NoGrowth(Growth):
    pass


@dataclass(eq=False)
class PlateauGrowth(Growth, ABC):
    patience: int = 2
    min_delta: float = 0.01
    cooldown: int = 1
    max_events: int = 10
    max_events_per_task: int | None = None
    max_parameters: int | None = None
    min_steps_left: int = 10

    def __post_init__(self) -> None:
        check_range("growth.patience", self.patience, at_least=1)
        check_range("growth.min_delta", self.min_delta, at_least=0)
        check_range("growth.cooldown", self.cooldown, at_least=0)
        check_range("growth.max_events", self.max_events, at_least=0)
        check_range("growth.max_events_per_task", self.max_events_per_task, at_least=0)
        check_range("growth.max_parameters", self.max_parameters, at_least=1)
        check_range("growth.min_steps_left", self.min_steps_left, at_least=1)
        self._events = 0
        self.start_task()

    @abstractmethod
    def enlarge(self, network: nn.Module) -> Change | None:
        """The operation itself, without the counting of `grow`.

        Args:
            network: It is changed in place.
        """

    @abstractmethod
    def parameters_added(self, network: nn.Module) -> int:
        """How many the next growth would add.

        Args:
            network: The model as it is now.
        """

    def start_task(self, tasks: int = 1) -> None:
        self._plateau = Plateau(self.patience, self.min_delta, self.cooldown)
        self._left_in_task = (self.max_events if self.max_events_per_task is None else self.max_events_per_task) * tasks
        self.pending = False

    def on_validation_loss(self, context: Context, loss: float, steps_left: float) -> None:
        plateau = self._plateau.observe(loss)
        self.exhausted = plateau and not self._may_grow(context.network)
        if plateau and not self.exhausted and steps_left >= self.min_steps_left:
            self.pending = True

    def _may_grow(self, network: nn.Module) -> bool:
        if self._events >= self.max_events or self._left_in_task <= 0:
            return False
        size = sum(parameter.numel() for parameter in network.parameters())
        return self.max_parameters is None or size + self.parameters_added(network) <= self.max_parameters

    def grow(self, network: nn.Module) -> Change | None:
        self._events += 1
        self._left_in_task -= 1
        self.pending = False
        return self.enlarge(network)

    def state_dict(self) -> dict[str, object]:
        return {
            "plateau": asdict(self._plateau),
            "events": self._events,
            "left_in_task": self._left_in_task,
            "pending": self.pending,
        }

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        stored = cast(dict[str, Any], state_dict)
        self._plateau = Plateau(**stored["plateau"])
        self._events, self._left_in_task = stored["events"], stored["left_in_task"]
        self.pending = stored["pending"]
