"""Warnings about a run's data and settings: printed when they arise, and kept for its `result.json`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_logger = logging.getLogger("perdure")
_open_lists: ContextVar[tuple[list[str], ...]] = ContextVar("perdure_warnings", default=())
_is_silenced = ContextVar("perdure_silenced", default=False)


def warn(message: str, *arguments: object) -> None:
    """Print a warning, and record it once in the run's `result.json`, whatever the caller's logging level.

    A warning that says nothing about the results, such as one about a damaged checkpoint, should only be logged.

    Args:
        message: It may hold `%s`, as for `logging`.
        *arguments: What goes there.
    """
    if _is_silenced.get():
        return
    text = message % arguments if arguments else message
    for messages in _open_lists.get():
        if text not in messages:
            messages.append(text)
    _logger.warning("%s", text)


@contextmanager
def collected() -> Iterator[list[str]]:
    """Give a list that gains each warning of this thread, once, while the block lasts."""
    messages: list[str] = []
    token = _open_lists.set((*_open_lists.get(), messages))
    try:
        yield messages
    finally:
        _open_lists.reset(token)


@contextmanager
def silenced() -> Iterator[None]:
    """For a first look at data that is then read again, with its warnings."""
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)


class _Printer(logging.Handler):
    """Says each thing once, as a model and its data are looked at again after they have been checked."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() in self._said:
            return
        self._said.add(record.getMessage())
        # sys.stderr is looked up each time, as a progress bar replaces it while it is drawn.
        print(f"Warning: {record.getMessage()}", file=sys.stderr)


def print_warnings() -> None:
    """For processes that are perdure's own. As a library it leaves logging to its caller."""
    _logger.handlers, _logger.propagate = [_Printer()], False
