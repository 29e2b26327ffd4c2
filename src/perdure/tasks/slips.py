"""Naming a new label that may be a known one, mistyped."""

import re
from collections.abc import Collection, Sequence

from rapidfuzz.distance import OSA

from perdure.data.reading.labels import plain_spelling
from perdure.system.warning_log import warn

_SHORTEST = 3  # letters; among shorter labels, such as "no" and "go", one edit says nothing
_NUMBERING = re.compile(r"\d+|\b\w\b")  # what tells plan_1 from plan_2, and plan_a from plan_b


def warn_of_slips(task: str, as_written: Sequence[str], as_read: Sequence[str], known: Collection[str]) -> None:
    """`as_read` are a task's labels, after those that differ from a `known` one only in spelling have become that one.

    A slip is only named, as two real labels may be as close: "time" and "timer".
    """
    for written, label in zip(as_written, as_read, strict=True):
        if written != label and label in known:
            warn(f"Task '{task}': the label {written!r} is read as the known label {label!r}.")
        elif label not in known and (near := next((other for other in known if is_a_slip(label, other)), None)):
            warn(
                f"Task '{task}': the new label {label!r} is one typing slip from the known label {near!r}, and is "
                "learned as a class of its own. If they are the same, mend the file or merge them with labels.rename."
            )


def is_a_slip(label: str, other: str) -> bool:
    """Whether they differ only in case, in spaces, and in one letter that is added, dropped, changed or swapped."""
    first, second = (re.sub(r"[\s_-]+", " ", plain_spelling(text)).strip() for text in (label, other))
    joined = first.replace(" ", ""), second.replace(" ", "")
    if joined[0] == joined[1]:
        return any(map(str.isalpha, first))  # -1 is not 1
    if max(map(len, joined)) < _SHORTEST or OSA.distance(*joined, score_cutoff=1) > 1:
        return False
    are_numbered = _NUMBERING.search(first) and _NUMBERING.search(second)
    return not (are_numbered and _NUMBERING.sub("", first).split() == _NUMBERING.sub("", second).split())
