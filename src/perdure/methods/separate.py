"""`method=separate`: an adapter for each task. Nothing is forgotten and nothing is shared."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from perdure.methods.base import Method
from perdure.methods.rehearsal import Rehearsal, ReplaySettings
from perdure.training import state
from perdure.training.module import TaskModule
from perdure.training.tensor_tree import snapshot

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Separate(Method):
    """Every task starts from the run's first weights, and is scored with its own last ones.

    With `adapter=none` that is a whole model for each task. A shared head is copied too, so even in the domain
    scenario this method is told which task a row is from.
    """

    adapter_per_task: ClassVar[bool] = True
    keeps_architecture: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.first: dict[str, Tensor] = {}
        self.learned: dict[str, dict[str, Tensor]] = {}

    def rehearsal(self, settings: ReplaySettings) -> Rehearsal:
        if settings.size:
            log.warning("replay.size has no effect with method=separate, which never changes an earlier adapter.")
        return Rehearsal(replace(settings, size=0))

    def on_task_start(self, learner: TaskModule) -> None:
        self.first = self.first or snapshot(_contested(learner))
        state.fit_adapters(learner.network, self.first)
        state.load_weights(_contested(learner), self.first)

    def on_task_end(self, learner: TaskModule) -> None:
        self.learned[learner.task_name] = snapshot(_contested(learner))

    @contextmanager
    def serving(self, learner: TaskModule, task: str) -> Iterator[bool]:
        with state.borrowed_weights(learner.network, self.learned.get(task, {})):
            yield task in self.learned or not self.learned

    def move_to(self, device: torch.device) -> None:
        """The stored weights stay in main memory."""

    def state_dict(self) -> dict[str, Any]:
        return {"first": self.first, "learned": dict(self.learned)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.first, self.learned = state_dict["first"], state_dict["learned"]


def _contested(learner: TaskModule) -> dict[str, Tensor]:
    """The weights that every task would train: all but the heads that belong to one."""
    shared = learner.view.heads != (learner.task_name,)
    return {name: t for name, t in learner.trained_weights().items() if shared or not name.startswith("heads.")}
