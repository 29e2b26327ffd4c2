"""What the task loop asks of a method, beyond Lightning's hooks."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from perdure.growth.change import Change
from perdure.methods.rehearsal import Rehearsal, ReplaySettings
from perdure.training.protocol import Learner, LearnerCallback
from perdure.training.tensor_tree import moved, size_in_bytes


class Method(LearnerCallback):
    """A method adds terms to the loss and owns its state, but never the optimiser's step.

    `state_dict` must hold everything that it has learned, as tensors and plain values: it is what a
    checkpoint stores, and what is rolled back with the weights before growth.
    """

    #: Whether it protects earlier tasks by a term named "penalty", and by nothing else.
    regulariser: ClassVar[bool] = False
    #: Whether the heads of earlier tasks go on training.
    trains_all_heads: ClassVar[bool] = False
    #: Whether each task is served by the weights that were saved after it, and not by the latest.
    adapter_per_task: ClassVar[bool] = False
    #: Whether growth in depth or width would defeat its purpose.
    keeps_architecture: ClassVar[bool] = False
    #: Whether the backbone trains in evaluation mode.
    without_dropout: ClassVar[bool] = False
    #: The settings that change nothing until task 1 has been scored. A sweep over these trains that task once.
    after_first_task: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def is_shipped(cls) -> bool:
        """Whether it is one of perdure's own. Any other might unfreeze or rewrite any weight."""
        return cls.__module__.startswith("perdure.")

    def prepare(self, network: Any) -> None:
        """Once, when the adapter is in place: the time to freeze what the method never trains."""

    def check(self, network: nn.Module) -> None:
        """Raise InputError if the method cannot work with this network."""

    def check_tasks(self, tasks: int) -> None:
        """Likewise, if it cannot work with a sequence of this many."""

    def rehearsal(self, settings: ReplaySettings) -> Rehearsal:
        """The rehearsal that runs beside the method."""
        return Rehearsal(settings)

    def stage(self, next_task: int, tasks: int) -> range:
        """Which of the `tasks` to train at once, when those before `next_task` have been learned."""
        return range(next_task, next_task + 1)

    def on_task_start(self, learner: Any) -> None:
        """Before a task's first step. A task may take several fits; this is called once."""

    def on_task_end(self, learner: Any) -> None:
        """After a task's last step, before the tasks are scored: the time to consolidate."""

    def on_growth(self, learner: Any, change: Change) -> None:
        """The network has grown in depth or width, within a task."""

    def serving(self, learner: Any, task: str) -> AbstractContextManager[bool]:
        """Within it the network is as `task` should be scored with. It gives False if there is no such state."""
        return nullcontext(True)

    def artifacts(self) -> dict[str, dict[str, Tensor]]:
        """Tensors to store beside each task's adapter, by file name without `.safetensors`."""
        return {}

    def state_bytes(self, learner: Learner) -> int:
        """What it carries from one task to the next."""
        return size_in_bytes(self.state_dict())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self.move_to(pl_module.device)

    def move_to(self, device: torch.device) -> None:
        if state := self.state_dict():
            self.load_state_dict(moved(state, device))
