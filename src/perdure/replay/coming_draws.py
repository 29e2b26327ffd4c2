"""Foreseeing which stored rows a later step will draw, so that worker processes can decode their images for it."""

from collections.abc import Callable

import numpy as np

from perdure.replay.buffer import ReplayBuffer
from perdure.replay.reservoir import Reservoir


class ComingDraws:
    """Follows the replay buffer from one step on, without changing it.

    The forecast can be wrong: a step that the guard skips offers the buffer nothing. So its batches are known by their
    rows, and a step makes any others itself.

    Args:
        step_rows: From a step's number to its own rows, as the buffer numbers them.
    """

    def __init__(self, buffer: ReplayBuffer, step: int, step_size: int, step_rows: Callable[[int], np.ndarray]) -> None:
        self._buffer, self._step, self._step_size, self._step_rows = buffer, step, step_size, step_rows
        self._held = Reservoir(buffer.size, buffer.rows)

    def at(self, step: int) -> list[np.ndarray]:
        """The rows of each of a step's draws. Ask for the steps in rising order."""
        buffer = self._buffer
        while buffer.rehearsal.fills_at_each_step and self._step < step:
            self._held = buffer.after_offer(self._held, self._step_rows(self._step))
            self._step += 1
        if not len(self._held):
            return []
        return [buffer.drawn_at(step, purpose, self._held, self._step_size) for purpose in buffer.rehearsal.draws]
