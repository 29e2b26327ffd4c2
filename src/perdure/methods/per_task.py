"""What `separate` and `merge` share: every task trains the run's first weights, and what it ends with is kept."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from perdure.methods.base import Method
from perdure.methods.online_ewc import OnlineEWC
from perdure.tasks.sequence import SHARED_HEAD
from perdure.training import state
from perdure.training.module import TaskModule
from perdure.training.tensor_tree import Settled, snapshot


@dataclass(eq=False)
class PerTask(Method):
    keeps_architecture: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.first: dict[str, Tensor] = {}
        self.learned: dict[str, dict[str, Tensor]] = {}

    def on_task_start(self, learner: TaskModule) -> None:
        self.first = self.first or Settled(snapshot(_contested(learner)))
        self.put(learner, self.first)

    def on_task_end(self, learner: TaskModule) -> None:
        self.learned[learner.task_name] = Settled(snapshot(_contested(learner)))

    def put(self, learner: TaskModule, weights: Mapping[str, Tensor]) -> None:
        state.fit_adapters(learner.network, weights)
        state.load_weights(_contested(learner), weights)

    def move_to(self, device: torch.device) -> None:
        """The stored weights stay in main memory."""

    def state_dict(self) -> dict[str, Any]:
        return {"first": self.first, "learned": dict(self.learned)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.first, self.learned = state_dict["first"], state_dict["learned"]


def task_fisher(learner: TaskModule) -> dict[str, Tensor]:
    """The Kronecker Fisher of the task that has just been fitted, from a pass over it."""
    probe = OnlineEWC()
    probe.on_task_end(learner)
    return snapshot(probe.elastic.fisher)


def _contested(learner: TaskModule) -> dict[str, Tensor]:
    """The weights that every task would train: all but the heads that belong to one."""
    shared = learner.view.heads == (SHARED_HEAD,) and learner.task_name != SHARED_HEAD
    return {name: t for name, t in learner.trained_weights().items() if shared or not name.startswith("heads.")}
