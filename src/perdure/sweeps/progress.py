"""Saying, on standard error, how far the preparation of a large sweep has come."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

Item = TypeVar("Item")
_SECONDS_BETWEEN_LINES = 2.0
_MANY_JOBS = 10


def say(line: str) -> None:
    with suppress(OSError):  # a closed terminal or pipe must not end the jobs
        print(line, file=sys.stderr, flush=True)


def counted(jobs: Sequence[Item], done: str) -> Iterator[Item]:
    """Yields the jobs, with a line such as "Planned 300 of 1,000 jobs" now and then if they are many and slow."""
    said_at = time.monotonic()
    for number, job in enumerate(jobs):
        if len(jobs) >= _MANY_JOBS and time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
            said_at = time.monotonic()
            say(f"{done} {number:,} of {len(jobs):,} jobs")
        yield job
