"""The job function that every launcher runs: take a job's folder to its end, from wherever it stands.

As a program, `python -m perdure.sweeps.launchers.worker FOLDER`, it stops when its standard input closes.
"""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from perdure.storage.folder import SHARED_WORK, RunFolder
from perdure.sweeps.launchers.stalls import StallWatch, end_within
from perdure.sweeps.pausing import pause_after
from perdure.system import heartbeat
from perdure.system.errors import InputError, RunError, exit_status, one_line
from perdure.system.warning_log import print_warnings

SECONDS_TO_SAVE = 600.0  # before a job whose sweep is gone is taken to hang
ENDED_BY_SIGTERM = (128 + signal.SIGTERM, -signal.SIGTERM)  # exit statuses: after saving, and without


def run(path: Path, start_method: str = "fork") -> int:
    """Run the job in a folder. Returns the exit status, and leaves the cause of a failure in the folder."""
    folder = RunFolder(path)
    with heartbeat.beating(folder.heartbeat), heartbeat.while_busy():
        from perdure.launch.job import Job
        from perdure.launch.start import launch

    print_warnings()
    try:
        shared = path.parent / SHARED_WORK
        job = Job(
            folder.read_config(), path, shared if shared.is_dir() else None, folder.heartbeat, pause_after(folder)
        )
        launch(job, start_method)
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        known = isinstance(error, InputError | RunError | KeyboardInterrupt)
        print(error if known else traceback.format_exc(), file=sys.stderr, flush=True)
        if not isinstance(error, KeyboardInterrupt):
            folder.mark_failed(one_line(error))
        return exit_status(error)
    finally:
        with suppress(OSError):
            folder.heartbeat.unlink()
    return 0


def run_forked(path: Path, environment: Mapping[str, str]) -> None:
    """A job of the local launcher, in a process from the fork server."""
    gc.freeze()  # a collection would walk, and so copy, all that the fork server has imported
    os.setsid()  # one group with its ranks, so that the launcher can end them all
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.update(environment)
    with RunFolder(path).log.open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    parent = multiprocessing.parent_process()
    assert parent is not None
    _stop_after(lambda: wait([parent.sentinel]))

    import torch

    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    sys.exit(run(path))


class WatchedJob:
    """A job of a cluster launcher, on its node. If it stalls, it is ended and retried there."""

    def __init__(self, path: Path, stall_seconds: float | None) -> None:
        self._folder = RunFolder(path)
        self._watch = StallWatch(self._folder, stall_seconds)
        self._process = _start_process(path)

    def wait(self) -> int:
        """Returns its exit status."""
        # Not a blocking wait, which ray.cancel cannot interrupt, and whose lock a signal handler may need.
        while self._process.poll() is None:
            time.sleep(0.1)
            if self._watch.has_stalled():
                end_within(self._process, 0)
                if not self._watch.may_retry:
                    self._folder.mark_failed(self._watch.explanation())
                    return 1
                self._process = _start_process(self._folder.path)
                self._watch.restart()
        return self._process.returncode

    def stop(self, seconds: float) -> None:
        end_within(self._process, seconds)


def _start_process(path: Path) -> subprocess.Popen[bytes]:
    """Start the job in a child process, which saves and stops if this process disappears."""
    if not path.is_dir():
        raise RunError(f"{path} does not exist on the job's node. Put out= on a file system that all nodes share.")
    # Slurm's warning signal may reach every process of a job; it is for the parent.
    command = ["sh", "-c", 'trap "" USR1 USR2; exec "$@"', "sh", sys.executable, "-m", __name__, str(path)]
    with RunFolder(path).log.open("ab") as log:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0)


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "killed by SIGKILL, which is also how the system ends a process when memory runs out: see `perdure plan`"
    return f"killed by {signal.Signals(-status).name}" if status < 0 else f"ended with exit status {status}"


def _stop_after(parent_ends: Callable[[], Any]) -> None:
    def watch() -> None:
        parent_ends()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SECONDS_TO_SAVE)
        with suppress(OSError):
            os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    _stop_after(lambda: os.read(0, 1))
    sys.exit(run(Path(sys.argv[1])))
