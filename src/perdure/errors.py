"""The errors that users see, and the checks that word them."""

import difflib
import importlib
import logging
import math
import signal
import sys
from collections.abc import Iterable
from typing import Any


class InputError(ValueError):
    """Bad configuration or data. The command line prints the message alone and exits 2."""


class RunError(RuntimeError):
    """A failure with a known cause. The command line prints the message alone and exits 1."""


class NotFinite(RunError):
    """A model's outputs are not numbers."""


class Interrupted(KeyboardInterrupt):
    """Work stopped on a signal and can be resumed. The command line exits 128 + `signum`."""

    def __init__(self, signum: int, advice: str = "") -> None:
        super().__init__(signum, advice)
        self.signum = signum
        self.advice = advice

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.signum).name}. {self.advice}".strip()


def exit_status(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return 128 + getattr(error, "signum", signal.SIGINT)
    return 2 if isinstance(error, InputError) else 1


def one_line(error: BaseException) -> str:
    """The cause of a failure, short enough for a table or for result.json."""
    text = " ".join(str(error).split())[:600]
    return text if isinstance(error, InputError | RunError | Interrupted) else f"{type(error).__name__}: {text}"


class _WarningPrinter(logging.Handler):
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
    logger = logging.getLogger("perdure")
    logger.handlers, logger.propagate = [_WarningPrinter()], False


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence or two that name the choice nearest to `word`, and all of them if they are few."""
    options = sorted(set(choices))
    parts = [f"Did you mean '{near}'?" for near in difflib.get_close_matches(word, options, n=1, cutoff=0)]
    if 1 < len(options) <= 15:
        parts.append(f"Choices: {', '.join(options)}.")
    return " ".join(parts)


def check_choice(key: str, value: str, choices: Iterable[str]) -> None:
    options = list(choices)
    if value not in options:
        raise InputError(f"{key}={value} is not valid. {suggest(str(value), options)}")


def check_range(
    key: str,
    value: float | None,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> None:
    """Refuse a number that is not finite or breaks a bound. None stands for "unset" and passes."""
    if value is None:
        return
    holds = {
        f"at least {at_least}": at_least is None or value >= at_least,
        f"above {above}": above is None or value > above,
        f"at most {at_most}": at_most is None or value <= at_most,
        f"below {below}": below is None or value < below,
        "finite": math.isfinite(value),
    }
    for rule, held in holds.items():
        if not held:
            raise InputError(f"{key}={value} is not valid: it must be {rule}.")


def import_extra(module: str, extra: str, feature: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"{feature} needs {module}. Install perdure with its '{extra}' extra: pip install '.[{extra}]'"
        ) from None
