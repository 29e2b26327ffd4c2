"""Foreseeing which stored rows a later step will draw, so that worker processes can decode their images for it."""

from collections.abc import Callable
from copy import copy

import numpy as np

from perdure.replay.buffer import ReplayBuffer


class ComingDraws:
    """Follows a copy of the replay buffer from one step on.

    The forecast can be wrong: a step that the guard skips offers the buffer nothing. So its batches are known by their
    rows, and a step makes any others itself.

    Args:
        step_rows: From a step's number to its own rows, as the buffer numbers them.
    """

    def __init__(self, buffer: ReplayBuffer, step: int, step_size: int, step_rows: Callable[[int], np.ndarray]) -> None:
        self._buffer, self._step, self._step_size, self._step_rows = copy(buffer), step, step_size, step_rows

    def at(self, step: int) -> list[np.ndarray]:
        """The rows of each of a step's draws. Ask for the steps in rising order."""
        buffer = self._buffer
        while buffer.rehearsal.fills_at_each_step and self._step < step:
            buffer.offer(self._step_rows(self._step))
            self._step += 1
        return [buffer.drawn_at(step, purpose, self._step_size) for purpose in buffer.rehearsal.draws if len(buffer)]
