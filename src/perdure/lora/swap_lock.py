"""A lock that many forward passes share, and that a change of adapter has to itself."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class SwapLock:
    """A readers-writer lock. A waiting writer holds up new readers, so it cannot starve. A reader may enter again."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers: Counter[int] = Counter()
        self._writer: int | None = None  # inside, or waiting for the readers to leave
        self._held_up = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return SwapLock, ()  # a copy of a model gets a lock of its own

    @contextmanager
    def shared(self) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            if me not in self._readers and self._writer not in (None, me):
                self._held_up += 1
                try:
                    self._changed.wait_for(lambda: self._writer is None)
                finally:
                    self._held_up -= 1
                    self._changed.notify_all()
            self._readers[me] += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers -= Counter([me])
                self._changed.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        me = threading.get_ident()
        try:
            with self._changed:
                if me in self._readers:
                    raise RuntimeError("Adapters cannot change within a forward pass or `pinned`: it would never end.")
                # Those that the last writer held up go first, or a loop of swaps would starve them.
                self._changed.wait_for(lambda: self._writer is None and not self._held_up)
                self._writer = me
                self._changed.wait_for(lambda: not self._readers)
            yield
        finally:
            with self._changed:
                if self._writer == me:
                    self._writer = None
                self._changed.notify_all()
