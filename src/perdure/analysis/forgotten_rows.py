"""The test rows that a run did better on just after their own task than it does now, from its saved predictions."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from perdure.analysis.runs import FileVersion, file_version
from perdure.storage import predictions
from perdure.storage.folder import RunFolder

MOST_TASKS = 5  # a run may have 100 tasks of 100,000 rows, and `perdure watch` redraws its page every second
EXAMPLES = 3  # of each task

Prediction = Mapping[str, Any]  # a line of a predictions file


@dataclass(frozen=True)
class RowChanges:
    compared: int  # rows with a score in both files
    worse: int
    better: int
    right_or_wrong: bool  # every score is 0 or 1, so a row that is worse was right and is wrong
    examples: list[tuple[Prediction, Prediction]]  # then and now, of the rows that lost most


@dataclass
class ForgottenRows:
    tasks: dict[int, RowChanges | None]  # by the task's index, from the one that forgot most; None if unreadable
    candidates: int  # how many tasks have predictions from both times


def find(folder: RunFolder, result: Mapping[str, Any]) -> ForgottenRows:
    """Compare each task's predictions after its own training with those after the last finished task.

    Only the `MOST_TASKS` tasks whose score fell most between those two times are read.
    """
    names, matrix = result["tasks"], result["matrix"]
    last, sign = len(matrix) - 1, 1 if result["higher_is_better"] else -1
    files, falls = {}, {}
    for index in range(last):
        then, now = (file_version(folder.predictions(after, names[after], names[index])) for after in (index, last))
        if then and now and None not in (matrix[index][index], matrix[last][index]):
            files[index] = then, now
            falls[index] = sign * (matrix[index][index] - matrix[last][index])
    chosen = heapq.nlargest(MOST_TASKS, falls, key=falls.__getitem__)
    return ForgottenRows({index: _compare(*files[index], sign) for index in chosen}, len(files))


@lru_cache(maxsize=64 * MOST_TASKS)  # it keeps the counts and the examples, and never a file's rows
def _compare(earlier: FileVersion, later: FileVersion, sign: int) -> RowChanges | None:
    then, now = (_scored_rows(path) for path, _ in (earlier, later))
    falls = {row: sign * (then[row]["score"] - now[row]["score"]) for row in then if row in now}
    if not falls:
        return None
    worse = [row for row, fall in falls.items() if fall > 0]
    return RowChanges(
        compared=len(falls),
        worse=len(worse),
        better=sum(fall < 0 for fall in falls.values()),
        right_or_wrong=sign > 0 and all(rows[row]["score"] in (0, 1) for rows in (then, now) for row in falls),
        examples=[(then[row], now[row]) for row in heapq.nlargest(EXAMPLES, worse, key=falls.__getitem__)],
    )


def _scored_rows(path: Path) -> dict[int, Prediction]:
    return {
        row: line
        for row, line in predictions.read(path).items()
        if isinstance(line.get("score"), int | float) and math.isfinite(line["score"])
    }
