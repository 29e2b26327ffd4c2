"""The replay buffer: a sample of earlier rows, which is rehearsed at every step beside any method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from perdure.replay.reservoir import Reservoir
from perdure.system.errors import InputError, check_range
from perdure.system.seeding import numpy_stream
from perdure.system.warning_log import warn


@dataclass
class ReplaySettings:
    """The replay buffer that any method may have.

    Args:
        size: The most rows that it holds. With 0 there is none.
        balanced: Whether each class gets an equal share of them.
        batch_size: The rows that are rehearsed at each step. By default, as many as a full step has of its own.
    """

    size: int = 0
    balanced: bool = False
    batch_size: int | None = None

    def __post_init__(self) -> None:
        check_range("replay.size", self.size, at_least=0)
        check_range("replay.batch_size", self.batch_size, at_least=1)


@dataclass(frozen=True)
class Rehearsal:
    """How a method wants the replay buffer to be used.

    Args:
        settings: The user's `replay` section.
        weight: Of the mean loss on drawn rows, which each step adds as "replay". With 0 nothing is added.
        fills_itself: Whether a task's rows are offered to the buffer when it ends. If not, the method calls `keep`.
        fills_at_each_step: Whether the method keeps `with_step_rows` after every step.
        draws: The purposes that every step draws rows for. Worker processes decode the images of these ahead.
    """

    settings: ReplaySettings
    weight: float = 1.0
    fills_itself: bool = True
    fills_at_each_step: bool = False
    draws: tuple[str, ...] = ("replay",)

    def without_buffer(self, reason: str) -> "Rehearsal":
        """For a method that has no use for one. It warns a user who has asked for one.

        Args:
            reason: Names the method, and says why.
        """
        if self.settings.size:
            warn("replay.size has no effect with %s.", reason)
        return replace(self, settings=replace(self.settings, size=0))


class Draw(NamedTuple):
    """The numbers of this batch's part of the drawn `rows`, and the `weight` that a mean over them has in the step."""

    rows: np.ndarray
    weight: float = 1.0


class RowSource(ABC):
    """Numbered rows, from which a buffer's batches are made."""

    @abstractmethod
    def priorities(self, rows: np.ndarray) -> np.ndarray:
        """A fixed random number from 0 to 1 for each row."""

    @abstractmethod
    def classes(self, rows: np.ndarray) -> np.ndarray:
        """For each row, a value that it shares with the rows of its task and class."""

    @abstractmethod
    def of_step(self, batch: object) -> np.ndarray:
        """The rows of the step that `batch` is part of."""

    @abstractmethod
    def of_task(self) -> Iterator[np.ndarray]:
        """The rows of the task that has just ended, in one piece or several."""

    @abstractmethod
    def batch(self, rows: np.ndarray) -> tuple[object, Sequence[int]]:
        """A batch of the sorted `rows`, and their order in it."""

    @abstractmethod
    def batch_size(self, batch: object) -> int:
        """How many rows a training batch has, over all ranks."""

    def step_size(self, batch: object) -> int:
        """How many rows a step has, over its accumulated batches."""
        return self.batch_size(batch)

    def part(self, rows: np.ndarray, batch: object) -> Draw:
        """The part of a step's drawn rows that goes with `batch`."""
        return Draw(rows)

    def labels(self, rows: np.ndarray) -> np.ndarray:
        """For each row, the column of its class among the logits."""
        raise InputError("This method needs the classes of stored rows, which perdure knows only in its own runs.")

    def features(self, rows: np.ndarray) -> Tensor:
        """For each of the sorted `rows`, what the heads read when it is scored."""
        raise InputError("This method needs the features of stored rows, which perdure has only in its own runs.")

    def retain(self, rows: np.ndarray) -> None:
        """No other row will be asked for, unless it comes again."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None: ...


class Rehearser(Protocol):
    """What a buffer needs of the `Context` that holds it."""

    seed: int

    @property
    def task_name(self) -> str: ...

    @property
    def task_step(self) -> int: ...

    def loss(self, batch: object) -> Tensor: ...

    def logits(self, batch: object) -> list[Tensor]: ...

    def rehearsed(self, stored: object, term: Callable[[], Tensor]) -> Tensor | Callable[[], Tensor]: ...


class ReplayBuffer:
    """A uniform sample of the rows that it has been offered, known by their numbers. A method has it from its context.

    Each row is seen as its task is scored.
    """

    def __init__(self, rehearsal: Rehearsal, source: RowSource, context: Rehearser) -> None:
        self.rehearsal, self.source, self._context = rehearsal, source, context
        self.size = rehearsal.settings.size
        self._reservoir = Reservoir(self.size)

    def __len__(self) -> int:
        return len(self._reservoir)

    @property
    def rows(self) -> np.ndarray:
        """The numbers of the rows that it holds, sorted."""
        return self._reservoir.rows

    def draw(self, batch: object, purpose: str) -> Draw:
        """Draw `replay.batch_size` rows for the step. They are the same for any number of ranks.

        Args:
            batch: The training batch, which says which part of the drawn rows is wanted.
            purpose: Any name. Draws with different names are independent.
        """
        rows = self.drawn_at(self._context.task_step, purpose, self._reservoir, self.source.step_size(batch))
        return self.source.part(rows, batch)

    def drawn_at(self, step: int, purpose: str, held: Reservoir, step_size: int) -> np.ndarray:
        """All rows that a step of the task draws. A method need not call it.

        Args:
            step: Its number.
            purpose: As for `draw`.
            held: What the buffer holds at that step.
            step_size: How many rows are drawn, unless `replay.batch_size` says so.
        """
        random = numpy_stream(self._context.seed, purpose, self._context.task_name, step)
        return held.draw(self.rehearsal.settings.batch_size or step_size, random)

    def rehearse(
        self,
        batch: object,
        purpose: str,
        weight: float,
        loss: Callable[[object, Sequence[int]], Tensor] | None = None,
    ) -> Tensor | Callable[[], Tensor]:
        """Draw rows, and give the term that trains on them. They go through BatchNorm with the new rows.

        Args:
            batch: The training batch.
            purpose: As for `draw`.
            weight: What their mean loss is multiplied by.
            loss: From their batch and the numbers of its rows to that mean. By default, `context.loss` of the batch.
        """
        context, drawn = self._context, self.draw(batch, purpose)
        if not drawn.weight:  # the step has drawn fewer rows than it has batches
            return torch.zeros(())
        stored, order = self.source.batch(drawn.rows)

        def term() -> Tensor:
            return weight * drawn.weight * (loss(stored, order) if loss else context.loss(stored))

        return context.rehearsed(stored, term)

    def batch(self, rows: np.ndarray) -> object:
        """A batch for the context to compute with.

        Args:
            rows: Sorted numbers, as `draw` gives them.
        """
        return self.source.batch(rows)[0]

    def logits(self, rows: np.ndarray) -> dict[int, Tensor]:
        """The model's logits for each row, by its number.

        Args:
            rows: Sorted numbers, as `draw` gives them.
        """
        batch, order = self.source.batch(rows)
        return dict(zip(order, self._context.logits(batch), strict=True))

    def task_rows(self) -> np.ndarray:
        """The numbers of all training rows of the task under way."""
        return np.concatenate(list(self.source.of_task()))

    def step_rows(self, batch: object) -> np.ndarray:
        """The numbers of the step's own rows, over all ranks and accumulated batches.

        Args:
            batch: A training batch of that step.
        """
        return self.source.of_step(batch)

    def labels(self, rows: np.ndarray) -> np.ndarray:
        """The column of each row's class among the logits. Declare `Need.CLASS_INCREMENTAL` to use it.

        Args:
            rows: Their numbers.
        """
        return self.source.labels(rows)

    def features(self, rows: np.ndarray) -> Tensor:
        """[rows, width], with no augmentation, dropout or gradient. Likewise, and every rank must call it.

        Args:
            rows: Sorted numbers.
        """
        return self.source.features(rows)

    def chunks(self, rows: np.ndarray, batch: object) -> list[np.ndarray]:
        """Cut many rows into pieces that fit in memory.

        Args:
            rows: Their numbers.
            batch: A training batch, as a measure of how many rows do.
        """
        size = self.source.batch_size(batch)
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def with_step_rows(self, batch: object) -> np.ndarray:
        """The rows that it would hold if it were offered those of the step. Nothing changes until `keep`.

        Args:
            batch: A training batch of that step.
        """
        return self.after_offer(self._reservoir, self.step_rows(batch)).rows

    def keep(self, rows: np.ndarray) -> None:
        """Hold these rows from now on.

        Args:
            rows: As `with_step_rows` gave them.
        """
        self._reservoir = Reservoir(self.size, rows)
        self.source.retain(rows)

    def end_task(self) -> None:
        """Offer it the rows of the task that has ended, unless the method fills it."""
        if self.size and self.rehearsal.fills_itself:
            for rows in self.source.of_task():
                self.offer(rows)

    def offer(self, rows: np.ndarray) -> None:
        """Keep those of its own rows and of these that have the lowest priorities.

        Args:
            rows: Their numbers.
        """
        self.keep(self.after_offer(self._reservoir, rows).rows)

    def after_offer(self, held: Reservoir, rows: np.ndarray) -> Reservoir:
        """What it would hold after an offer. A method need not call it.

        Args:
            held: What it holds before.
            rows: The numbers of the offered rows.
        """
        classes = self.source.classes if self.rehearsal.settings.balanced else None
        return held.offered(rows, self.source.priorities, classes)

    def state_dict(self) -> dict[str, object]:
        """For a checkpoint. A method need not call it."""
        return {"rows": torch.from_numpy(self.rows), **self.source.state_dict()} if len(self) else {}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """The reverse of `state_dict`.

        Args:
            state_dict: What that returned.
        """
        self._reservoir = Reservoir(self.size, np.asarray(state_dict.get("rows", ()), np.int64))
        if state_dict:
            self.source.load_state_dict(state_dict)
