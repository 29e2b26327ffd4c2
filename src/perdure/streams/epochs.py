"""`stream=none`: each task in shuffled epochs."""

import math
from dataclasses import dataclass

import numpy as np

from perdure.streams.source import BatchSource, TaskRows
from perdure.system.seeding import numpy_stream

# Rows are sorted by length within pools of this many steps: larger pools pad less and shuffle less.
_POOL_STEPS = 32


@dataclass
class Epochs(BatchSource):
    """Each epoch uses every row once, in a new order and in as few steps as possible.

    With `equal_steps`, the steps differ by at most one row: 35 rows at a step size of 16 make steps of 12, 12 and 11.
    Otherwise they make 16, 16 and 3, and the noisy gradient of those three rows counts as much as any.
    """

    def begin_task(self, task: TaskRows) -> None:
        super().begin_task(task)
        self._steps = self.steps_per_epoch(task.epoch_size, task.step_size)
        self._epoch: tuple[int, list[np.ndarray]] = (-1, [])  # the one last asked for, with the rows of its steps

    def rows(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self._steps)
        if epoch != self._epoch[0]:
            self._epoch = (epoch, self._shuffle(epoch))
        return self._epoch[1][position]

    def largest_step(self) -> int:
        task = self.task
        return math.ceil(task.epoch_size / self._steps) if task.equal_steps else min(task.step_size, task.epoch_size)

    def _shuffle(self, epoch: int) -> list[np.ndarray]:
        task, random = self.task, numpy_stream(self.task.seed, "epoch", epoch)
        every_row = task.epoch_size == task.count
        order = random.permutation(task.count) if every_row else random.choice(task.count, task.epoch_size, False)
        steps = self._into_steps(order)
        if task.lengths is None or not task.group_by_length:
            return steps
        pools = [np.concatenate(steps[start : start + _POOL_STEPS]) for start in range(0, len(steps), _POOL_STEPS)]
        order = np.concatenate([pool[np.argsort(-task.lengths[pool], kind="stable")] for pool in pools])
        steps = self._into_steps(order)
        return [steps[i] for i in random.permutation(len(steps))]

    def _into_steps(self, order: np.ndarray) -> list[np.ndarray]:
        if self.task.equal_steps:
            return np.array_split(order, self._steps)
        return np.split(order, range(self.task.step_size, len(order), self.task.step_size))
