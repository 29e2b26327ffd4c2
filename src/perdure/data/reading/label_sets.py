"""Several labels for a row: from columns of 0 and 1, or from one column of lists."""

import re
from collections.abc import Sequence

import numpy as np

from perdure.data.reading import labels as labelling
from perdure.data.reading.columns import CELL_SEPARATOR
from perdure.data.reading.conversations.lists import as_list
from perdure.data.reading.table_cells import Cells, category_key
from perdure.data.reading.tables import Table
from perdure.system.errors import InputError, suggest
from perdure.system.warning_log import warn

_BRACKETS = re.compile(r"[\[({](.*)[\])}]")
_YES = ("1", "x", "y", "✓")
_NO = ("0", "n")


def labels_of(train: Table, columns: Sequence[str], to_train_on: bool) -> list[str]:
    """The names of the columns, or in natural order all that the training rows' lists hold."""
    sets, rows = _sets(train, columns)
    found = {label for own in sets for label in own}
    if to_train_on and not found:
        raise InputError(f"No row of {train.source} has a label in {', '.join(map(repr, columns))}.")
    if _are_flags(train, columns):
        if to_train_on and (unused := [name for name in columns if name not in found]):
            warn(f"No row of {train.source} has the label {', '.join(map(repr, unused))}.")
        return list(columns)
    labels = sorted(found, key=labelling.natural)
    if to_train_on and (spellings := labelling.two_spellings(labels)):
        raise InputError(
            f"{_first_place(train, sets, rows, spellings[1])}: '{spellings[1]}' and '{spellings[0]}' may be one label "
            "or two, which is ambiguous. Spell them alike, or give them different names."
        )
    return labels


def targets(table: Table, columns: Sequence[str], labels: Sequence[str]) -> np.ndarray:
    """[rows, labels] of 0 and 1. The table may spell the training rows' `labels` in another way."""
    sets, rows = _sets(table, columns)
    own = sorted({label for one in sets for label in one})
    spelled = dict(zip(own, labelling.respelled(own, labels), strict=True))
    position = {label: at for at, label in enumerate(labels)}
    if unknown := next((label for label in own if spelled[label] not in position), None):
        place = _first_place(table, sets, rows, unknown)
        advice = suggest(unknown, labels[:2000])
        raise InputError(f"{place}: the label '{unknown}' is in no training row of this task. {advice}".strip())
    flags = np.zeros((len(sets), len(labels)), np.float32)
    for at, one in enumerate(sets):
        flags[at, [position[spelled[label]] for label in one]] = 1
    return flags[rows]


def _sets(table: Table, columns: Sequence[str]) -> tuple[list[list[str]], np.ndarray]:
    """The different sets of labels, and for each row the position of its own."""
    cells = Cells.of(table.arrow["labels"])
    texts = cells.texts.to_pylist()
    if not _are_flags(table, columns):
        return _lists(texts), cells.rows
    given = [text.split(CELL_SEPARATOR) for text in texts]
    for at, name in enumerate(columns):
        # Someone who ticks boxes leaves the others empty. Beside zeros, an empty cell may mean that nobody looked.
        has_zeros = any(category_key(row[at]) in _NO for row in given)
        for number, cell in enumerate(row[at] for row in given):
            if category_key(cell) not in (*_YES, *_NO) and (cell or has_zeros):
                found = f"has '{cell:.60}'" if cell else "is empty"
                raise InputError(
                    f"{table.where(int((cells.rows == number).argmax()))}: '{name}' {found}. Each of several columns "
                    "in benchmark.label_column must have 0 or 1 in every row. Mend it, or remove the row."
                )
    pairs = (zip(columns, row, strict=True) for row in given)
    return [[name for name, cell in row if category_key(cell) in _YES] for row in pairs], cells.rows


def _are_flags(table: Table, columns: Sequence[str]) -> bool:
    return len(columns) > 1 or set(map(category_key, table.arrow["labels"].unique().to_pylist())) == {"0", "1"}


def _lists(texts: list[str]) -> list[list[str]]:
    """Each is a list as JSON or Python writes it, or names with one separator between them: a;b, a|b or a,b."""
    bare = [inside[1] if (inside := _BRACKETS.fullmatch(text)) else text for text in texts]
    separator = next((mark for mark in ";|," if any(mark in text for text in bare)), ",")
    lists = []
    for text, inner in zip(texts, bare, strict=True):
        if (items := as_list(text)) is None:
            items = inner.split() if re.fullmatch(r"\[[\d. ]+\]", text) else inner.split(separator)  # NumPy's [1 0 1]
        lists.append([" ".join(str(item).split()).strip("'\"") for item in items])
    keys = [list(map(category_key, own)) for own in lists]
    if all(len(own) == len(keys[0]) > 1 and set(own) <= {"0", "1"} for own in keys):  # a flag for each label
        return [[str(at) for at, key in enumerate(own) if key == "1"] for own in keys]
    return [[label for label in own if label and label.casefold() not in ("nan", "null", "<na>")] for own in lists]


def _first_place(table: Table, sets: list[list[str]], rows: np.ndarray, label: str) -> str:
    return table.where(int(np.array([label in own for own in sets])[rows].argmax()))
