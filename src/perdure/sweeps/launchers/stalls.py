"""Telling a hung job from a slow one, by its heartbeat, and ending a process within a known time."""

import os
import signal
import subprocess
import time
from contextlib import suppress

from perdure.storage.folder import RunFolder
from perdure.system import heartbeat

RETRIES = 2  # of a job that has stalled


class StallWatch:
    """Watches one job over all of its attempts. It reads only its own clock, as a node's may differ."""

    def __init__(self, folder: RunFolder, seconds: float | None) -> None:
        self._folder, self._seconds = folder, seconds
        self.stalls = 0
        self.restart()

    def restart(self) -> None:
        """Start the clock for a new attempt."""
        self._beat, self._beaten_at = "", time.monotonic()

    def has_stalled(self) -> bool:
        """Whether the attempt has made no progress for too long. If so it is counted, and noted in the job's log."""
        beat, _ = heartbeat.read(self._folder.heartbeat)
        if beat and beat != self._beat:
            self._beat, self._beaten_at = beat, time.monotonic()
        if self._seconds is None or time.monotonic() - self._beaten_at < self._seconds:
            return False
        self.stalls += 1
        with suppress(OSError), self._folder.log.open("a") as log:
            print(f"This job {self.explanation()}.", file=log)
        return True

    @property
    def may_retry(self) -> bool:
        return self.stalls <= RETRIES

    def explanation(self) -> str:
        then = f"is retried ({self.stalls} of {RETRIES})" if self.may_retry else f"has had its {RETRIES} retries"
        return f"made no progress for hydra.launcher.stall_seconds={self._seconds:g}, was ended, and {then}"


def end_within(process: subprocess.Popen[bytes], seconds: float) -> None:
    """Ask the leader of a process group to save and end, and after `seconds` kill the group."""
    process.terminate()
    signal_group(process.pid, signal.SIGCONT)  # a stopped process would never see the request
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    signal_group(process.pid, signal.SIGKILL)
    process.wait()


def signal_group(leader: int | None, signum: int) -> None:
    """Signal a job and its ranks, if any of them is left."""
    assert leader is not None
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signum)
