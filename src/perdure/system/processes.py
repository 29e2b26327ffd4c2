"""What a process needs from the system: its share of the cores, output that may close, and signals to stop."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import FrameType
from typing import Any, TextIO

from perdure.system.errors import Interrupted


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def avoid_leaked_semaphores() -> None:
    """For a process that may end abruptly: tqdm, even when hidden, makes one that Python then warns about."""
    from tqdm.std import TqdmDefaultWriteLock

    TqdmDefaultWriteLock.mp_lock = None


class _Forgiving:
    """An output stream that turns into /dev/null once nobody reads it."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or Path(os.devnull).open("w")  # noqa: SIM115 (it was closed when the process began)

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except OSError:
            self._give_up()
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._give_up()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _give_up(self) -> None:
        with suppress(OSError, ValueError), Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())  # for what is buffered, and for child processes


@contextmanager
def outliving_readers() -> Iterator[None]:
    """Within it, printing does nothing once its pipe or terminal has closed: training must not end with them."""
    out: Any = _Forgiving(sys.stdout)
    err: Any = _Forgiving(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            err.flush()


class _StopNow(Exception):
    """Not a KeyboardInterrupt, which Lightning would turn into exit status 1."""


class StopRequest:
    """A signal only sets `signum`, and the work stops where its state is whole."""

    #: The first signal received, or 0.
    signum = 0

    @contextmanager
    def listening(self) -> Iterator["StopRequest"]:
        """Catch SIGTERM, SIGINT and, unless it is ignored as under nohup, SIGHUP. A second Ctrl-C stops at once."""
        caught = [signal.SIGTERM, signal.SIGINT]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            caught.append(signal.SIGHUP)
        in_main_thread = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._handle) for number in caught if in_main_thread}
        try:
            yield self
        except _StopNow:
            raise Interrupted(signal.SIGINT, "The work since the last checkpoint was not saved.") from None
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        if signum == self.signum == signal.SIGINT:
            raise _StopNow
        self.signum = self.signum or signum
