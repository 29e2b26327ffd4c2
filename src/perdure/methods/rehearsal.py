"""The `replay` config section: a buffer of earlier rows, rehearsed at every step beside any method."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

from perdure.errors import check_range
from perdure.methods.reservoir import Reservoir
from perdure.seeding import numpy_stream
from perdure.tasks.batches import Share
from perdure.tasks.pool import Pool
from perdure.tasks.sequence import TaskView
from perdure.training.module import TaskModule
from perdure.training.protocol import LearnerCallback
from perdure.warning_log import warn


@dataclass
class ReplaySettings:
    size: int = 0
    balanced: bool = False
    batch_size: int | None = None

    def __post_init__(self) -> None:
        check_range("replay.size", self.size, at_least=0)
        check_range("replay.batch_size", self.batch_size, at_least=1)


class Rehearsal(LearnerCallback):
    """Adds `weight` × the mean loss of rows drawn from the buffer, under the name "replay".

    Each row is seen as its task is scored. A task's rows are offered to the buffer when the task ends, unless
    the method does that itself. A run holds all of its data, so the buffer holds only the rows' numbers.
    """

    def __init__(self, settings: ReplaySettings, weight: float = 1.0, fills_itself: bool = True) -> None:
        self.settings, self.weight, self.fills_itself = settings, weight, fills_itself
        self.buffer = Reservoir(settings.size)
        self._seed: int | None = None  # of the rows' priorities, which must outlast a new seed under `init_from`

    def set_stage(self, learner: TaskModule) -> None:
        if not self.settings.size:
            return
        self.pool = Pool(learner.stage.seen)
        self.first_row = self.pool.starts[learner.stage.tasks.start]  # of the task under way
        self._seed = learner.seed if self._seed is None else self._seed
        streams = (numpy_stream(self._seed, "reservoir", view.task.name) for view in self.pool.views)
        self._priorities = np.concatenate(
            [s.random(n) for s, n in zip(streams, np.diff(self.pool.starts), strict=True)]
        )
        self._classes = _classes(self.pool.views) if self.settings.balanced else None

    def offered(self, rows: np.ndarray) -> Reservoir:
        return self.buffer.offered(rows, self._priorities, self._classes)

    def draw(self, learner: TaskModule, part: int, purpose: str) -> Share:
        """This batch's part of the step's rows from the buffer, which are the same for any number of ranks."""
        random = numpy_stream(learner.seed, purpose, learner.task_name, learner.cursor.step)
        rows = self.buffer.draw(self.settings.batch_size or learner.step_size, random)
        return Share.of(self.pool, rows, part, learner.parts)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        assert isinstance(pl_module, TaskModule)
        if len(self.buffer) and self.weight:
            share = self.draw(pl_module, batch.part, "replay")
            loss = pl_module.scorer.mixed_loss(self.pool.mixture(share.rows).to(pl_module.device))
            pl_module.add_loss("replay", self.weight * share.weight * loss)

    def on_task_end(self) -> None:
        if self.settings.size and self.fills_itself:
            self.buffer = self.offered(np.arange(self.first_row, len(self.pool)))

    def state_dict(self) -> dict[str, Any]:
        return {"rows": torch.from_numpy(self.buffer.rows), "seed": self._seed} if len(self.buffer) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.buffer = Reservoir(self.settings.size)
        if state_dict:
            self.buffer, self._seed = replace(self.buffer, rows=state_dict["rows"].numpy()), state_dict["seed"]


def without_buffer(settings: ReplaySettings, method: str) -> Rehearsal:
    """For a method that has no use for one. `method` names it, and says why."""
    if settings.size:
        warn("replay.size has no effect with %s.", method)
    return Rehearsal(replace(settings, size=0))


def _classes(views: Sequence[TaskView]) -> np.ndarray:
    """A number for each row: one for each class of each task, or for the task if it has no classes."""
    numbers: dict[Any, int] = {}
    found = []
    for view in views:
        rows = view.task.splits["train"]
        labels = (getattr(rows, "references", None) or rows.targets.tolist()) if view.task.labels else [0] * len(rows)
        found += [numbers.setdefault((view.task.name, label), len(numbers)) for label in labels]
    return np.array(found)
