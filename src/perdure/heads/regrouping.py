"""Heads whose labels have been merged or retired.

A head keeps all of its rows, so whatever a method has stored of it (a Fisher, anchors, a teacher, logits) stays
valid. Only the label of each row changes: it may be `RETIRED`, or the same as another row's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from perdure.heads.fitted import NEVER

RETIRED = ""  # which no file can have as a label


@dataclass(frozen=True)
class Regrouping:
    #: The rows of each label that has several. The last of them stands for all.
    merged: list[list[int]]
    #: The rows that stand for no label.
    spare: list[int]

    @classmethod
    def of(cls, labels: Sequence[str]) -> Self | None:
        """From the label of each row. None if each row has a label of its own."""
        rows: dict[str, list[int]] = {}
        for row, label in enumerate(labels):
            rows.setdefault(label, []).append(row)
        retired, merged = rows.pop(RETIRED, []), [own for own in rows.values() if len(own) > 1]
        spare = sorted([*retired, *(row for own in merged for row in own[:-1])])
        return cls(merged, spare) if spare else None

    def apply(self, logits: Tensor) -> Tensor:
        """[examples, rows] to the same shape. A merged label has the sum of its parts' probabilities."""
        regrouped = logits.clone()
        for rows in self.merged:
            regrouped[:, rows[-1]] = logits[:, rows].logsumexp(1)
        regrouped[:, self.spare] = NEVER
        return regrouped
