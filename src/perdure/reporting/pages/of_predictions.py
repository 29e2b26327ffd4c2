"""The part of a run's page that shows the test rows that it did better on just after their own task than now."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from perdure.analysis.runs import FileVersion, file_version
from perdure.reporting import text
from perdure.reporting.cells import ReportTable
from perdure.reporting.pages import markup
from perdure.storage import predictions
from perdure.storage.folder import RunFolder

_MOST_TASKS = 5  # a run may have 100 tasks of 100,000 rows, and `perdure watch` redraws its page every second
_EXAMPLES = 3  # of each task
_LONGEST_TEXT = 300
_KINDS = {
    True: "Rows that were right after their own task, and are wrong now.",
    False: "Rows whose score worsened most since their own task. These tasks do not score a row as right or wrong.",
}

Prediction = Mapping[str, Any]  # a line of a predictions file


@dataclass(frozen=True)
class RowChanges:
    compared: int  # rows with a score in both files
    worse: int
    better: int
    right_or_wrong: bool  # every score is 0 or 1, so a row that is worse was right and is wrong
    examples: list[tuple[Prediction, Prediction]]  # then and now, of the rows that lost most


def parts(folder: RunFolder, stored_names: Sequence[str], result: Mapping[str, Any]) -> Iterator[str]:
    """The counts and examples of forgotten rows, as HTML. A run that saved no predictions has none.

    Each task's predictions after its own training are compared with those after the last finished task, for the tasks
    whose score fell most. The files go by the tasks' `stored_names`, as those in `result` are anonymised.
    """
    matrix, last, sign = result["matrix"], len(result["matrix"]) - 1, 1 if result["higher_is_better"] else -1
    files, falls = {}, {}
    for index in range(last):
        paths = (folder.predictions(after, stored_names[after], stored_names[index]) for after in (index, last))
        earlier, later = map(file_version, paths)
        if earlier and later and None not in (matrix[index][index], matrix[last][index]):
            files[index] = earlier, later
            falls[index] = sign * (matrix[index][index] - matrix[last][index])
    if not files:
        return
    caption = f'Test rows just after their own task ("then") and after {result["tasks"][last]} ("now").'
    caption += " Where a row is either right or wrong, those that are worse were right and are now wrong."
    if len(files) > _MOST_TASKS:
        caption += f" These are the {_MOST_TASKS} of {len(files)} tasks whose score fell most."
    counts = [["task", "metric", "then", "now", "rows", "worse now", "better now"]]
    cards: dict[bool, dict[str, dict[str, str]]] = {kind: {} for kind in _KINDS}
    for index in heapq.nlargest(_MOST_TASKS, falls, key=falls.__getitem__):
        name, changes = result["tasks"][index], _compare(*files[index], sign)
        scores = [text.number(matrix[after][index]) for after in (index, last)]
        row = [name, result["task_metrics"][index], *scores]
        if changes is None:
            counts.append([*row, "-", "-", "-"])
            caption += f" The predictions of {name} cannot be read."
            continue
        counts.append([*row, f"{changes.compared:,}", f"{changes.worse:,}", f"{changes.better:,}"])
        for then, now in changes.examples:
            title = f"{name}, row {then['row']}"
            if not changes.right_or_wrong:
                measure = "score" if result["higher_is_better"] else "loss"
                title += f": {measure} {text.number(then['score'])} → {text.number(now['score'])}"
            cards[changes.right_or_wrong][title] = _fields(then, now)
    yield markup.heading("Forgotten rows") + markup.table(ReportTable(caption, counts, 2))
    for kind, examples in cards.items():
        if examples:
            yield markup.paragraph(_KINDS[kind], f"At most {_EXAMPLES} of each task.") + markup.cards(examples)


@lru_cache(maxsize=64 * _MOST_TASKS)  # it keeps the counts and the examples, and never a file's rows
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
        examples=[(then[row], now[row]) for row in heapq.nlargest(_EXAMPLES, worse, key=falls.__getitem__)],
    )


def _scored_rows(path: Path) -> dict[int, Prediction]:
    return {
        row: line
        for row, line in predictions.read(path).items()
        if isinstance(line.get("score"), int | float) and math.isfinite(line["score"])
    }


def _fields(then: Prediction, now: Prediction) -> dict[str, str]:
    values = {"input": now.get("input"), "target": now.get("target")}
    values |= {"then": then.get("prediction"), "now": now.get("prediction")}
    return {name: text.printable(_shortened(_as_text(value))) for name, value in values.items() if value is not None}


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value) or "(empty)"


def _shortened(whole: str) -> str:
    """The middle is cut, as a prompt often ends with its question."""
    half = _LONGEST_TEXT // 2
    return whole if len(whole) <= _LONGEST_TEXT else f"{whole[:half]} […] {whole[-half:]}"
