"""The `checkpoint` config section, and the files in a run's `checkpoints/`."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perdure.errors import check_range
from perdure.results.files import write_atomically
from perdure.training import tensor_tree

log = logging.getLogger(__name__)


@dataclass
class Checkpointing:
    """A checkpoint is also written after every task and when the run is told to stop."""

    every_n_steps: int | None = None
    every_seconds: float = 300.0

    def __post_init__(self) -> None:
        check_range("checkpoint.every_n_steps", self.every_n_steps, at_least=1)
        check_range("checkpoint.every_seconds", self.every_seconds, above=0)

    def due(self, step: int, seconds_since_last: float) -> bool:
        if self.every_n_steps is not None:
            return step % self.every_n_steps == 0
        return seconds_since_last >= self.every_seconds


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.latest = folder / "latest.safetensors"
        self.previous = folder / "previous.safetensors"
        self.best = folder / "best.safetensors"

    def save(self, state: dict[str, Any]) -> None:
        write_atomically(self.latest, tensor_tree.to_bytes(state), keep_old_as=self.previous)

    def save_best(self, state: dict[str, Any]) -> None:
        write_atomically(self.best, tensor_tree.to_bytes(state))

    def load(self) -> dict[str, Any] | None:
        """The newest whole checkpoint, or None. A damaged one is set aside, so that it displaces no good one."""
        for path in (self.latest, self.previous):
            if path.exists():
                try:
                    return tensor_tree.read(path)
                except tensor_tree.DamagedFile as error:
                    path.replace(path.with_suffix(".damaged"))
                    remedy = "the previous checkpoint" if self.previous.exists() else "the start of the run"
                    log.warning("%s is damaged (%s). Falling back to %s.", path, error, remedy)
        return None
