"""Foreseeing which stored rows a later step will draw, so that worker processes can decode their images for it."""

from typing import TYPE_CHECKING

import numpy as np

from perdure.replay.reservoir import Reservoir
from perdure.tasks.batches import StepPart
from perdure.tasks.pool import Mixture, Pool

if TYPE_CHECKING:
    from perdure.training.run_context import RunContext


class ComingDraws:
    """Follows the replay buffer from the present step on, without changing it.

    The forecast can be wrong: a step that the guard skips offers the buffer nothing. So its batches are known by their
    rows, and a step makes any others itself.
    """

    def __init__(self, context: "RunContext") -> None:
        self._context, self._buffer, self._step = context, context.buffer, context.cursor.step
        self._held = Reservoir(context.buffer.size, context.buffer.rows)
        self.pool = Pool(context.stage.seen)

    def batches(self, step: int, part: int, parts: int) -> dict[bytes, Mixture]:
        """For one part of a step, each draw's batch by the bytes of its rows. Ask for the steps in rising order."""
        context, buffer = self._context, self._buffer
        while buffer.rehearsal.fills_at_each_step and self._step < step:
            rows = self.pool.starts[context.task_index] + context.plan.indices(self._step)
            self._held, self._step = buffer.after_offer(self._held, rows), self._step + 1
        found = {}
        for purpose in buffer.rehearsal.draws if len(self._held) else ():
            drawn: np.ndarray = buffer.drawn_at(step, purpose, self._held, context.step_size)
            if (own := StepPart.of(self.pool, drawn, part, parts)).examples:
                found[own.rows.tobytes()] = self.pool.mixture(own.rows, context.augmentation_draw(step))
        return found
