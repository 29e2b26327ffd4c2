"""Which rows make up each step, and how a step is divided among ranks and accumulated batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from perdure.data.rows import Encoded
from perdure.system.seeding import numpy_stream
from perdure.tasks.pool import Pool

# Rows are sorted by length within pools of this many steps: larger pools pad less and shuffle less.
_POOL_STEPS = 32


class StepPlan:
    """The rows of every step, as a function of the seed and the step's number alone.

    So the data cursor is one integer, and neither the device count nor accumulation changes what a step sees.
    Each epoch uses every row once, in as few steps of at most `step_size` rows as possible.

    Args:
        by_length: Whether the rows of a step are of similar length.
        equal_steps: Whether the steps differ by at most one row: 35 rows at a step size of 16 make steps of 12, 12
            and 11. Otherwise they make 16, 16 and 3, and the noisy gradient of those three rows counts as much as any.
    """

    def __init__(
        self, rows: Encoded | Pool, step_size: int, seed: int, by_length: bool = True, equal_steps: bool = True
    ) -> None:
        self._count, self._epoch_size = len(rows), rows.epoch_size()
        self._lengths = rows.lengths() if by_length else None
        self._step_size, self._equal_steps = step_size, equal_steps
        self._seed = seed
        self._epoch: tuple[int, list[np.ndarray]] = (-1, [])
        self.steps_per_epoch = math.ceil(self._epoch_size / step_size)
        equal_size = math.ceil(self._epoch_size / self.steps_per_epoch)
        self.largest_step = equal_size if equal_steps else min(step_size, self._epoch_size)

    def indices(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch[0]:
            self._epoch = (epoch, self._shuffle(epoch))
        return self._epoch[1][position]

    def _shuffle(self, epoch: int) -> list[np.ndarray]:
        random = numpy_stream(self._seed, "epoch", epoch)
        every_row = self._epoch_size == self._count
        order = random.permutation(self._count) if every_row else random.choice(self._count, self._epoch_size, False)
        steps = self._into_steps(order)
        if self._lengths is None:
            return steps
        pools = [np.concatenate(steps[start : start + _POOL_STEPS]) for start in range(0, len(steps), _POOL_STEPS)]
        order = np.concatenate([pool[np.argsort(-self._lengths[pool], kind="stable")] for pool in pools])
        steps = self._into_steps(order)
        return [steps[i] for i in random.permutation(len(steps))]

    def _into_steps(self, order: np.ndarray) -> list[np.ndarray]:
        return np.array_split(order, self.steps_per_epoch) if self._equal_steps else _cut(order, self._step_size)


@dataclass
class StepPart:
    """One of the parts into which a step's rows are divided, over ranks and accumulated batches."""

    rows: np.ndarray  # never empty: where there are fewer rows than parts, a filler with no weight
    examples: int
    weight: float
    part: int

    @classmethod
    def of(cls, pool: Pool, indices: np.ndarray, part: int, parts: int) -> "StepPart":
        rows = np.array_split(indices, parts)[part]
        weight = pool.terms(rows) * parts / pool.terms(indices)
        return cls(rows if len(rows) else indices[:1], len(rows), weight, part)

    def batch(self, pool: Pool, draw: int | None = None) -> Any:
        return replace(pool.batch(self.rows, draw), examples=self.examples, weight=self.weight, part=self.part)


def step_batches(pool: Pool, indices: np.ndarray, accumulate: int, rank: int, ranks: int) -> Iterator[Any]:
    """This rank's `accumulate` batches of a step."""
    parts = accumulate * ranks
    return (StepPart.of(pool, indices, part, parts).batch(pool) for part in range(rank, parts, ranks))


def _cut(order: np.ndarray, size: int) -> list[np.ndarray]:
    return [order[start : start + size] for start in range(0, len(order), size)]
