"""Scores of a classifier on some rows, each of which has a set of true labels and a set of predicted ones."""

from collections import Counter
from collections.abc import Sequence, Set
from typing import NamedTuple, TypedDict


class LabelledRow(NamedTuple):
    true: frozenset[str]
    predicted: frozenset[str]

    @property
    def is_right(self) -> bool:
        return self.true == self.predicted


class LabelScore(TypedDict):
    rows: int  # that have the label
    accuracy: float  # on those rows, which is the label's recall
    precision: float | None  # None if it is never predicted
    f1: float


def on_labels(rows: Sequence[LabelledRow], labels: Set[str], several: bool) -> dict[int, LabelledRow]:
    """By position, what counts if only these labels do.

    Where a row has one label, that is the rows which have one of them. Where it has `several`, it is those labels of
    every row.
    """
    if several:
        return {at: LabelledRow(row.true & labels, row.predicted & labels) for at, row in enumerate(rows)}
    return {at: row for at, row in enumerate(rows) if row.true <= labels}


def micro_f1(rows: Sequence[LabelledRow]) -> float:
    """2·right / (true + predicted), over all rows' labels. Where each row has one label, this is the accuracy."""
    either = sum(len(row.true) + len(row.predicted) for row in rows)
    return 2 * sum(len(row.true & row.predicted) for row in rows) / either if either else 1.0


def by_label(rows: Sequence[LabelledRow]) -> dict[str, LabelScore]:
    """For each label that some row truly has, in alphabetical order."""
    true = Counter(label for row in rows for label in row.true)
    predicted = Counter(label for row in rows for label in row.predicted)
    right = Counter(label for row in rows for label in row.true & row.predicted)
    return {
        label: LabelScore(
            rows=count,
            accuracy=right[label] / count,
            precision=right[label] / predicted[label] if predicted[label] else None,
            f1=2 * right[label] / (count + predicted[label]),
        )
        for label, count in sorted(true.items())
    }
