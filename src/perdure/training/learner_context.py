"""The context for someone's own Lightning module, whose batches perdure cannot look into."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from perdure.fisher.signals import Likelihoods
from perdure.training import weights
from perdure.training.context import Context, TaskInfo
from perdure.training.kept_rows import LoaderRows, Pieces
from perdure.training.replay import Rehearsal, ReplayBuffer
from perdure.training.settings import ReplaySettings

if TYPE_CHECKING:
    from perdure.training.learner import Learner

# The base class has these as plain attributes, which no method sets.
# mypy: disable-error-code="override"


class LearnerContext(Context):
    def __init__(self, learner: "Learner") -> None:
        super().__init__()
        self._learner, self.seed = learner, torch.initial_seed()
        self._earlier: list[TaskInfo] = []
        self._ended: TaskInfo | None = None
        #: The steps of this task's earlier fits.
        self.steps_before_fit = 0
        self.buffer = ReplayBuffer(Rehearsal(ReplaySettings()), LoaderRows(), self)

    def note_task_end(self) -> None:
        self._ended = self.current_tasks[0]

    def begin_fit(self) -> None:
        """A task that has ended becomes an earlier one only now, so that every method's `end_task` sees the same."""
        if self._ended is not None:
            self._earlier, self._ended, self.steps_before_fit = [*self._earlier, self._ended], None, 0

    @property
    def network(self) -> nn.Module:
        return self._learner.network

    @property
    def device(self) -> torch.device:
        return self._learner.device

    @property
    def task_name(self) -> str:
        return self._learner.task_name or f"task {self.task_index + 1}"

    @property
    def task_index(self) -> int:
        return len(self._earlier)

    @property
    def task_step(self) -> int:
        return self.steps_before_fit + self._learner.global_step

    @property
    def earlier_tasks(self) -> list[TaskInfo]:
        return self._earlier

    @property
    def current_tasks(self) -> list[TaskInfo]:
        return [TaskInfo(self.task_name)]

    def task_batches(self, max_rows: int | None = None) -> Iterator[object]:
        return self._learner.task_batches(max_rows)

    def loss(self, batch: object) -> Tensor:
        return -self.log_likelihoods(batch).values.mean()

    def log_likelihoods(self, batch: object, sampled: bool = False) -> Likelihoods:
        found = [self._learner.log_likelihoods(piece, sampled) for piece in self._pieces(batch)]
        return found[0] if len(found) == 1 else Likelihoods(torch.cat([piece.values for piece in found]))

    def logits(self, batch: object) -> list[Tensor]:
        found = []
        for piece in self._pieces(batch):
            outputs, real = self._learner.logits_of(piece), None
            if outputs.dim() == 3:
                with torch.no_grad():
                    real = self._learner.log_likelihoods(piece, False).mask_of("")
            if real is not None and real.shape == outputs.shape[:2]:
                found += [row[mask.bool()] for row, mask in zip(outputs, real, strict=True)]
            else:
                found += [row.reshape(-1, outputs.shape[-1]) for row in outputs]
        return found

    def counts(self, batch: object) -> bool:
        return self._learner.counts(batch)

    def fisher_batches(self, batch: object) -> Sequence[object]:
        return [part for piece in self._pieces(batch) for part in self._learner.fisher_batches(piece)]

    def trained_weights(self, with_task_heads: bool = True) -> dict[str, Tensor]:
        return weights.trained_weights(self.network)

    def log(self, name: str, value: float) -> None:
        self._learner.log(name, value)

    def _pieces(self, batch: object) -> list[object]:
        if not isinstance(batch, Pieces):
            return [batch]
        return [self._learner.transfer_batch_to_device(piece, self.device, 0) for piece in batch]
