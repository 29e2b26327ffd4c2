"""The `tracker` config group.

W&B runs in a child process that reads the run's folder. So it cannot stop training by failing or by hanging,
cannot prompt, and leaves alone any W&B run that the caller has open.
"""

import json
import logging
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from perdure.system.errors import check_choice, check_range, import_extra
from perdure.tracking import tensorboard

log = logging.getLogger(__name__)


@dataclass
class Tracker:
    def check(self) -> None:
        """Raise InputError if it cannot work here. It is asked before training, and not of a stored run."""

    def following(self, folder: Path) -> AbstractContextManager[None]:
        """Report on the run in `folder` while the block lasts."""
        return nullcontext()

    def summarise(self, sweep: Path) -> None:
        """Report the comparison of a sweep that has ended."""


@dataclass
class TensorBoard(Tracker):
    def check(self) -> None:
        import_extra("tensorboard", "tensorboard", "tracker=tensorboard")

    def following(self, folder: Path) -> AbstractContextManager[None]:
        return tensorboard.following(folder)


@dataclass
class WeightsAndBiases(Tracker):
    project: str = "perdure"
    entity: str | None = None
    tags: list[str] = field(default_factory=list)
    mode: str = "auto"
    artifact: bool = False
    wait_seconds: float = 120.0

    def __post_init__(self) -> None:
        check_choice("tracker.mode", self.mode, ("auto", "offline"))
        check_range("tracker.wait_seconds", self.wait_seconds, above=0)

    @contextmanager
    def following(self, folder: Path) -> Iterator[None]:
        child = self._start([folder], self.wait_seconds)
        try:
            yield
        finally:
            if not _finished(child):
                log.warning(
                    "W&B did not get all of this run, which is whole in its folder. Send it with `perdure sync`."
                )

    def summarise(self, sweep: Path) -> None:
        with self.following(sweep):
            pass

    def send(self, folders: Sequence[Path]) -> bool:
        """Send runs and sweeps that have ended, however long that takes. Returns whether all were sent."""
        return _finished(self._start(folders, None))

    def _start(self, folders: Sequence[Path], seconds: float | None) -> subprocess.Popen[bytes] | None:
        """The child follows its run until its input closes, and then has `seconds` to finish."""
        order: dict[str, Any] = {"tracker": asdict(self), "folders": list(map(str, folders)), "seconds": seconds}
        with suppress(OSError):
            # In a session of its own, so that Ctrl-C lets it report the interruption.
            command = [sys.executable, "-P", "-m", f"{__package__}.sender"]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
            assert child.stdin is not None
            child.stdin.write(json.dumps(order).encode() + b"\n")
            child.stdin.flush()
            return child
        return None


def _finished(child: subprocess.Popen[bytes] | None) -> bool:
    if child is None:
        return False
    try:
        child.communicate(b"\n")  # not only its end, which a forked process may still hold open
    except KeyboardInterrupt:
        child.kill()
        raise
    return child.returncode == 0
