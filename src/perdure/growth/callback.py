"""The `growth` config group: a callback that stops the fit on a plateau, and grows the model between fits."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from lightning.pytorch import Trainer
from torch import nn

from perdure.errors import check_range
from perdure.growth.plateau import Plateau
from perdure.training.validation import ValidationListener


class Growth(ValidationListener):
    """Parameters added inside a fit are silently left out of DDP. So the callback only ends the fit and sets
    `pending`; its owner then goes back to the best weights, calls `grow` and starts a new `Trainer`.
    """

    kind: ClassVar[str] = "none"
    pending = False

    def check(self, network: nn.Module) -> None:
        """Raise InputError if this network cannot grow in this way."""

    def start_task(self, tasks: int = 1) -> None:
        """Losses on the new task are not compared with those on the last. `tasks` may be trained at once."""

    def grow(self, network: nn.Module) -> None:
        """Grow, leaving the outputs unchanged."""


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
    min_steps_left: int = 10

    def __post_init__(self) -> None:
        check_range("growth.patience", self.patience, at_least=1)
        check_range("growth.min_delta", self.min_delta, at_least=0)
        check_range("growth.cooldown", self.cooldown, at_least=0)
        check_range("growth.max_events", self.max_events, at_least=0)
        check_range("growth.max_events_per_task", self.max_events_per_task, at_least=0)
        check_range("growth.min_steps_left", self.min_steps_left, at_least=1)
        self._events = 0
        self.start_task()

    @abstractmethod
    def enlarge(self, network: nn.Module) -> None:
        """The operation itself."""

    def start_task(self, tasks: int = 1) -> None:
        self._plateau = Plateau(self.patience, self.min_delta, self.cooldown)
        self._left_in_task = (self.max_events if self.max_events_per_task is None else self.max_events_per_task) * tasks
        self.pending = False

    def on_validation_loss(self, trainer: Trainer, loss: float, steps_left: float) -> None:
        allowed = self._events < self.max_events and self._left_in_task > 0
        if self._plateau.observe(loss) and allowed and steps_left >= self.min_steps_left:
            self.pending = trainer.should_stop = True

    def grow(self, network: nn.Module) -> None:
        self.enlarge(network)
        self._events += 1
        self._left_in_task -= 1
        self.pending = False

    def state_dict(self) -> dict[str, Any]:
        return {
            "plateau": asdict(self._plateau),
            "events": self._events,
            "left_in_task": self._left_in_task,
            "pending": self.pending,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._plateau = Plateau(**state_dict["plateau"])
        self._events, self._left_in_task = state_dict["events"], state_dict["left_in_task"]
        self.pending = state_dict["pending"]
