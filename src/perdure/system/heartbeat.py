"""Signs of progress from a sweep's job, in a file in its folder, by which a launcher tells slow from hung.

Outside a sweep no file is set, and every call does nothing.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SECONDS_BETWEEN_BEATS = 0.25
_BUSY_SHARE = 0.01  # of one core

_file: Path | None = None
_last_beat = 0.0


@contextmanager
def beating(file: Path | None) -> Iterator[None]:
    """Send this process's beats to `file` while the block lasts."""
    global _file
    before, _file = _file, file
    try:
        beat()
        yield
    finally:
        _file = before


def beat(waiting_for: str = "") -> None:
    """A step has been taken or a batch scored; or the job is alive, and `waiting_for` another one's work."""
    global _last_beat
    if _file is not None and (waiting_for or time.monotonic() - _last_beat >= _SECONDS_BETWEEN_BEATS):
        _last_beat = time.monotonic()
        with suppress(OSError):
            _file.write_text(f"{_last_beat}\n{waiting_for}", encoding="utf-8", errors="replace")


@contextmanager
def while_busy() -> Iterator[None]:
    """Beat for as long as the process computes, in libraries that cannot beat: importing, downloading, tokenising."""
    done = threading.Event()

    def watch() -> None:
        used = time.process_time() - time.thread_time()
        while not done.wait(_SECONDS_BETWEEN_BEATS):
            before, used = used, time.process_time() - time.thread_time()
            if used - before > _BUSY_SHARE * _SECONDS_BETWEEN_BEATS:
                beat()

    if _file is not None:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def read(file: Path) -> tuple[str, str]:
    """Something that differs after every beat, and what the job waits for, if anything."""
    with suppress(OSError):
        stamp, _, waiting = file.read_text(encoding="utf-8", errors="replace").partition("\n")
        return stamp, waiting
    return "", ""
