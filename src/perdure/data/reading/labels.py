"""The classes of a task, and the signs that a column of labels is not what it seems."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from perdure.data.reading.columns import MissingColumn
from perdure.data.reading.tables import NoAnswers, Table
from perdure.errors import InputError, suggest
from perdure.warning_log import warn

# What data sets put where a row has no label.
_NO_LABEL = re.compile(r"-(1|9+|100)(\.0*)?|[-?]|nan|n/a|unlabell?ed|unknown", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MANY_WHOLE_NUMBERS = 20
_FEWEST_TEST_ROWS = 10  # in which one label throughout is no accident


def natural(name: str) -> tuple[list[Any], str]:
    """A sort key under which task2 comes before task10."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def classes(train: Table) -> list[str]:
    """The labels of the training rows, in natural order."""
    counts = _counts(train)
    labels = sorted(counts, key=natural)
    if len(labels) < 2:
        raise InputError(f"{train.source} has only the label '{labels[0]}'. A task needs at least two.")
    _warn_of_spellings(train, labels)
    for mark in filter(_NO_LABEL.fullmatch, labels if len(labels) > 2 else ()):
        warn(
            f"{train.source} has {counts[mark]:,} rows with the label '{mark}', which counts as a class. If it marks "
            f"a row as unlabelled, set benchmark.unlabelled={mark}."
        )
    if _are_measurements(labels):
        warn(
            f"{train.source}: the {len(labels):,} labels, such as {labels[0]} and {labels[-1]}, look like "
            "measurements, and are being treated as unrelated classes. Group them, or choose another label_column."
        )
    if single := [label for label in labels if counts[label] == 1]:
        row = train.arrow["label"].index(single[0]).as_py()
        others = f", as do {len(single) - 1:,} other classes" if len(single) > 1 else ""
        warn(
            f"{train.where(row)}: the class {single[0][:60]!r} has a single training row{others}. "
            "A header, a slip or swapped columns may have made it."
        )
    return labels


def unknown_label(table: Table, row: int, labels: list[str]) -> InputError:
    """The error for a row whose label no training row has."""
    label = table.arrow["label"][row].as_py()
    advice = suggest(label, labels[:2000])
    if _NO_LABEL.fullmatch(label):
        advice = f"If it marks a row as unlabelled, set benchmark.unlabelled={label}."
    return InputError(f"{table.where(row)}: the label '{label}' is in no training row of this task. {advice}".strip())


@contextmanager
def reading_test_rows(source: str, columns: Mapping[str, str | None], has_validation: bool) -> Iterator[None]:
    """Explain a test set that has no answers. `columns` holds the names of the label and the response."""
    try:
        yield
    except NoAnswers:
        raise _hidden(source, "none of its rows has one", has_validation) from None
    except MissingColumn as error:
        if error.name not in columns.values():
            raise
        raise InputError(f"{error} If the test labels are hidden: {_remedy(has_validation)}") from None


def check_test_labels(test: Table, labels: list[str], has_validation: bool) -> None:
    """Refuse a test set whose labels are all a placeholder, and warn of one where they may be."""
    first, *others = _counts(test)
    if others:
        return
    if first not in labels and (_NO_LABEL.fullmatch(first) or len(test.arrow) >= _FEWEST_TEST_ROWS):
        raise _hidden(test.source, f"every row has '{first}', which is no class", has_validation)
    if len(test.arrow) >= _FEWEST_TEST_ROWS:
        warn(
            f"Every row of {test.source} has the label '{first}'. If that only stands in for hidden labels, the test "
            f"scores mean nothing. {_remedy(has_validation)}"
        )


def _hidden(source: str, sign: str, has_validation: bool) -> InputError:
    return InputError(f"The test labels in {source} are hidden: {sign}. {_remedy(has_validation)}")


def _remedy(has_validation: bool) -> str:
    if has_validation:
        return "To score on the validation rows instead, set benchmark.test_split=validation."
    return "Give it labelled test rows, or a validation file and benchmark.test_split=validation."


def _counts(table: Table) -> dict[str, int]:
    return {entry["values"]: entry["counts"] for entry in table.arrow["label"].value_counts().to_pylist()}


def _warn_of_spellings(train: Table, labels: list[str]) -> None:
    spellings: dict[str, str] = {}
    for label in labels:
        plain = unicodedata.normalize("NFKC", label).casefold().replace("’", "'")
        first = spellings.setdefault(re.sub(r"\.0*$", "", plain), label)
        if first != label:
            warn(f"{train.source} has the labels '{first}' and '{label}', which count as two classes.")
            return


def _are_measurements(labels: list[str]) -> bool:
    """Fractions, or many whole numbers that are too far apart to be a numbering of classes."""
    if len(labels) < 3 or not all(map(_NUMBER.fullmatch, labels)):
        return False
    values = [float(label.replace(",", ".")) for label in labels]
    if not all(value.is_integer() for value in values):
        return True
    return len(values) > _MANY_WHOLE_NUMBERS and max(values) - min(values) > 2 * len(values)
