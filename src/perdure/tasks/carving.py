"""Setting training rows aside as test or validation rows, so that equal inputs stay on one side."""

from collections import Counter, defaultdict
from collections.abc import Hashable

import numpy as np

from perdure.data.rows import Rows
from perdure.tasks.task_data import TaskData

#: The split that each input has in a run's earlier tasks, by its number from `input_ids`.
KnownInputs = dict[int, str]


def input_ids(rows: Rows) -> np.ndarray:
    """A number for each row that is equal for equal inputs, within this process.

    Texts count as equal if they differ only in case and white space.
    """
    return np.fromiter((hash(_plain(key)) for key in rows.keys()), np.int64, len(rows))  # noqa: SIM118 (not a dict)


def carve(task: TaskData, split: str, order: np.ndarray, count: int, ids: np.ndarray, known: KnownInputs) -> np.ndarray:
    """Which of the task's training rows become its `split`, as a mask. It is all False if none can be spared.

    These are the last `count` rows of `order`, with three exceptions. Rows with equal `ids` go together or not at
    all. An input that an earlier task has keeps its split. No class loses its last training row.
    Rules before version 3 have none of these exceptions.
    """
    if task.rules_version < 3:
        return np.isin(np.arange(len(order)), order[-count:])
    targets = task.train.targets.numpy()
    has_classes = task.labels and targets.dtype.kind != "f"  # those of a regression are floats
    strata = with_groups(targets if has_classes else np.zeros(len(order), int), task)
    held = _Carving(strata, order[-count:]).of(split, order, ids.tolist(), known)
    if not held.any() and not task.labels:
        # All rows may have one prompt, such as "Write a poem". It is then the responses that are held out.
        held[order[-count:]] = len(np.unique(ids)) < 3 <= len(ids)
    return held


def with_groups(classes: np.ndarray, task: TaskData) -> np.ndarray:
    """A number for each pair of a class and a value of the column that the data set is to be divided by."""
    if not task.groups:
        return classes
    classes = classes if classes.ndim == 1 else np.zeros(len(classes), int)  # several labels for a row are no classes
    return classes + (classes.max() + 1) * np.unique(task.groups["train"], return_inverse=True)[1]


class _Carving:
    """Takes sets of equal rows until each stratum has given as many rows as it has among those that are `wanted`."""

    def __init__(self, strata: np.ndarray, wanted: np.ndarray) -> None:
        self._strata = strata
        self._total, self._quota = Counter(strata.tolist()), Counter(strata[wanted].tolist())
        self._taken = Counter[int]()
        self._missing = len(wanted)
        self._held = np.zeros(len(strata), bool)

    def of(self, split: str, order: np.ndarray, ids: list[int], known: KnownInputs) -> np.ndarray:
        copies = defaultdict(list)
        for row, key in enumerate(ids):
            copies[key].append(row)
        # A set has the place of its first row in `order`, so a frequent input is no likelier to go than a rare one.
        keys = [ids[row] for row in order[::-1].tolist() if copies[ids[row]][0] == row]
        free = [copies[key] for key in keys if key not in known]
        for key in keys:
            if known.get(key) == split:
                self._take(copies[key])
        for rows in free:
            if not self._missing:
                return self._held
            if 2 * self._needed(rows) > len(rows):
                self._take(rows)

        # What is left is too large for any quota. A test set still needs every class, and validation some rows.
        largest_share = 1 / 2 if split == "test" else 1 / 3
        for rows in sorted(free, key=len):
            strata = self._counts(rows)
            is_untested = split == "test" and any(self._quota[one] and not self._taken[one] for one in strata)
            is_bearable = len(rows) <= largest_share * sum(self._total[one] for one in strata)
            if is_bearable and (is_untested or not self._taken):
                self._take(rows)
        return self._held

    def _counts(self, rows: list[int]) -> Counter[int]:
        return Counter(self._strata[rows].tolist())

    def _needed(self, rows: list[int]) -> int:
        """How many of these rows fall within their strata's quotas."""
        return sum(min(n, max(0, self._quota[one] - self._taken[one])) for one, n in self._counts(rows).items())

    def _take(self, rows: list[int]) -> None:
        """Unless that would leave a stratum without a training row."""
        counts = self._counts(rows)
        if all(self._taken[one] + n < self._total[one] for one, n in counts.items()):
            self._missing -= self._needed(rows)
            self._taken.update(counts)
            self._held[rows] = True


def _plain(key: Hashable) -> Hashable:
    return tuple(text and " ".join(text.casefold().split()) for text in key) if isinstance(key, tuple) else key
