"""`method=lwf`: Learning without Forgetting (Li and Hoiem 2016), which distils the last model on the new task."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from perdure.errors import check_choice, check_range
from perdure.fisher.signals import evaluation_mode
from perdure.growth.change import Change
from perdure.methods.base import Method
from perdure.tasks.objectives import real_rows
from perdure.tasks.rows import Batch
from perdure.tasks.sequence import TaskView, heads_of
from perdure.training.module import TaskModule
from perdure.training.state import borrowed_weights


@dataclass(eq=False)
class LearningWithoutForgetting(Method):
    """Adds λ·Σ over earlier tasks of T²·KL(teacher ‖ model), on the new task's rows and that task's outputs.

    The teacher is the model as the last task left it, in evaluation mode. Tasks that share their outputs each
    count, so the past weighs more as it grows. Where new classes have joined those outputs, `softmax` says
    whether the model's distribution is over the `old` classes alone, or over all `seen`, of which the teacher
    gives the new ones no probability (as in van de Ven and Tolias 2019).
    """

    regulariser: ClassVar[bool] = True
    trains_all_heads: ClassVar[bool] = True
    after_first_task: ClassVar[tuple[str, ...]] = ("strength", "temperature", "softmax")
    strength: float = 1.0
    temperature: float = 2.0
    softmax: str = "old"

    def __post_init__(self) -> None:
        check_range("method.strength", self.strength, at_least=0)
        check_range("method.temperature", self.temperature, above=0)
        check_choice("method.softmax", self.softmax, ("old", "seen"))
        self.teacher: dict[str, Tensor] = {}
        self.heads: list[str] = []  # those that the teacher has

    def on_task_start(self, learner: TaskModule) -> None:
        if learner.stage.tasks.start and not self.teacher:  # after `init_from` a run of another method
            self._take(learner, learner.stage.earlier)

    def on_growth(self, learner: TaskModule, change: Change) -> None:
        self.teacher = self.teacher and change.carry(self.teacher)

    def on_task_end(self, learner: TaskModule) -> None:
        self._take(learner, learner.stage.seen)

    def _take(self, learner: TaskModule, learned: list[TaskView]) -> None:
        self.teacher = {name: tensor.clone() for name, tensor in learner.trained_weights().items()}
        # A head is named after the task that brought it, unless it is the one that all share.
        later = {view.task.name for view in learner.stage.seen[len(learned) :]}
        self.heads = [head for head in heads_of(learned) if head not in later]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        assert isinstance(pl_module, TaskModule)
        pl_module.keeps_features = True
        if not (self.teacher and self.strength):
            pl_module.add_loss("penalty", torch.zeros(()))
            return
        groups: dict[tuple[str, ...], list[TaskView]] = {}
        for view in pl_module.stage.earlier:
            groups.setdefault(view.heads, []).append(view)
        lessons = []
        with borrowed_weights(pl_module.network, self.teacher), evaluation_mode(pl_module.network):
            features = pl_module.scorer.features(batch.inputs)
            for heads, views in groups.items():
                old = TaskView(views[0].task, tuple(head for head in heads if head in self.heads))
                target = real_rows(pl_module.scorer.read(old, features), batch.targets)
                lessons.append((old if self.softmax == "old" else views[0], target, len(views)))
        pl_module.add_loss("penalty", partial(self._distil, pl_module, batch, lessons))

    def _distil(self, learner: TaskModule, batch: Batch, lessons: list[tuple[TaskView, Tensor, int]]) -> Tensor:
        assert learner.features is not None
        terms = []
        for view, target, tasks in lessons:
            outputs = real_rows(learner.scorer.read(view, learner.features), batch.targets)
            terms.append(tasks * view.task.objective.divergence(outputs, target, self.temperature).mean())
        return self.strength * batch.weight * torch.stack(terms).sum()

    def state_dict(self) -> dict[str, Any]:
        return {"teacher": self.teacher, "heads": self.heads}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.teacher, self.heads = state_dict["teacher"], state_dict["heads"]
