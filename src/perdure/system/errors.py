"""The errors that users see, and the checks that word them."""

import importlib
import math
import re
import signal
from collections.abc import Iterable
from typing import Any

_ALIKE = 0.7  # the least `_likeness` of a suggestion


class InputError(ValueError):
    """Bad configuration or data. The command line prints the message alone and exits 2."""


class RunError(RuntimeError):
    """A failure with a known cause. The command line prints the message alone and exits 1."""


class NotFinite(RunError):
    """A model's outputs are not numbers."""


class RewardFailed(RunError):
    """A reward has raised, or is not a finite number."""


class WriteFailed(RunError):
    """A file could not be written, as on a full disk. The command that wanted it adds how to go on."""


class UnmetNeed(RunError):
    """A method wants of a stream what only a run has, without having declared that need."""


class Refused(RunError):
    """An update would make the model worse. The command line prints the message alone and exits 3."""


class Interrupted(KeyboardInterrupt):
    """Work stopped on a signal and can be resumed. The command line exits 128 + `signum`.

    Args:
        signum: The signal's number.
        advice: How to go on.
    """

    def __init__(self, signum: int, advice: str = "") -> None:
        super().__init__(signum, advice)
        self.signum = signum
        self.advice = advice

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.signum).name}. {self.advice}".strip()


def exit_status(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return 128 + getattr(error, "signum", signal.SIGINT)
    return 2 if isinstance(error, InputError) else 3 if isinstance(error, Refused) else 1


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has a class for a GPU's, and raises a plain RuntimeError for main memory."""
    words = ("out of memory", "can't allocate memory", "Cannot allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(w in str(error) for w in words))


def one_line(error: BaseException) -> str:
    """The cause of a failure, short enough for a table or for result.json."""
    text = " ".join(str(error).split())[:600]
    return text if isinstance(error, InputError | RunError | Interrupted) else f"{type(error).__name__}: {text}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice for which `word` may be a slip, and one that lists all if they are few."""
    options = sorted(set(choices))
    nearest = max(options, key=lambda option: _likeness(word, option), default=None)
    parts = []
    if nearest is not None and _likeness(word, nearest) >= _ALIKE:
        parts.append(f"Did you mean '{nearest}'?")
    if options and len(options) <= 15 and len(options) > len(parts):
        parts.append(f"Choices: {', '.join(map(_shortened, options))}.")
    return " ".join(parts)


def _likeness(word: str, option: str) -> float:
    """From 0 to 1. A section that two dotted names share does not make them alike, and nor does a digit."""
    from rapidfuzz.distance import OSA, LCSseq

    word, option = word.casefold(), option.casefold()
    if "." in word and option.startswith(section := word[: word.index(".") + 1]):
        return _likeness(word.removeprefix(section), option.removeprefix(section))
    if not any(map(str.isalpha, word)):
        return 0.0
    abbreviated = word[0] == option[:1] and LCSseq.similarity(word, option) == len(word) > len(option) / 3
    a_part = word in re.split(r"[._]", option) or option.endswith(f".{word}")
    return max(OSA.normalized_similarity(word, option), _ALIKE if abbreviated or a_part else 0.0)


def _shortened(text: str) -> str:
    return text if len(text) <= 40 else f"{text[:39]}…"


def check_choice(key: str, value: str, choices: Iterable[str]) -> None:
    """Raise InputError, with the nearest choice, unless a setting has one of its choices.

    Args:
        key: As the user spells it, such as "method.space".
        value: What they gave.
        choices: What they may give.
    """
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
    """Raise InputError for a number that is not finite or breaks a bound.

    Args:
        key: As the user spells it, such as "method.strength".
        value: What they gave. None stands for "unset", and passes.
        at_least: A lower bound that it may equal.
        above: One that it may not.
        at_most: An upper bound that it may equal.
        below: One that it may not.
    """
    if value is None:
        return
    if value == "auto":
        raise InputError(f"{key}=auto is for a run, such as perdure.run starts. Here it must be a number.")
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


def imported(key: str, path: str) -> Any:
    """What the dotted `path` names. `key` is the setting that gave it."""
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        hint = " Is it on PYTHONPATH?" if isinstance(error, ModuleNotFoundError) else ""
        raise InputError(f"{key}={path} cannot be imported: {error}.{hint}") from None
