"""`method=separate`: an adapter for each task. Nothing is forgotten and nothing is shared."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from perdure.errors import InputError
from perdure.lora import lora_layers
from perdure.methods.per_task import PerTask, task_fisher
from perdure.methods.rehearsal import Rehearsal, ReplaySettings, without_buffer
from perdure.training import state
from perdure.training.module import TaskModule


@dataclass(eq=False)
class Separate(PerTask):
    """Each task is scored with its own last weights. With `fisher`, its Fisher is stored beside them, for merging.

    With `adapter=none` that is a whole model for each task. A shared head is copied too, so even in the domain
    scenario this method is told which task a row is from.
    """

    adapter_per_task: ClassVar[bool] = True
    fisher: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._last_fisher: dict[str, Tensor] = {}

    def check(self, network: nn.Module) -> None:
        if self.fisher and not lora_layers(network):
            raise InputError("method.fisher=true is for merging LoRA adapters, and cannot work with adapter=none.")

    def rehearsal(self, settings: ReplaySettings) -> Rehearsal:
        return without_buffer(settings, "method=separate, which never changes an earlier adapter")

    def on_task_end(self, learner: TaskModule) -> None:
        super().on_task_end(learner)
        self._last_fisher = task_fisher(learner) if self.fisher else {}

    @contextmanager
    def serving(self, learner: TaskModule, task: str) -> Iterator[bool]:
        with state.borrowed_weights(learner.network, self.learned.get(task, {})):
            yield task in self.learned or not self.learned

    def artifacts(self) -> dict[str, dict[str, Tensor]]:
        return {"fisher": self._last_fisher}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"fisher": self._last_fisher}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._last_fisher = state_dict["fisher"]
