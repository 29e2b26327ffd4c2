"""The part of a run's page that shows which rows it has forgotten."""

from collections.abc import Iterator, Mapping
from typing import Any

from perdure.analysis import forgotten_rows
from perdure.analysis.forgotten_rows import Prediction
from perdure.reporting import text
from perdure.reporting.cells import ReportTable
from perdure.reporting.pages import markup

_LONGEST_TEXT = 300
_KINDS = {
    True: "Rows that were right after their own task, and are wrong now.",
    False: "Rows whose score worsened most since their own task. These tasks do not score a row as right or wrong.",
}


def parts(found: forgotten_rows.ForgottenRows, result: Mapping[str, Any]) -> Iterator[str]:
    """The counts and examples of forgotten rows, as HTML. A run that saved no predictions has none."""
    if not found.tasks:
        return
    last = len(result["matrix"]) - 1
    caption = f'Test rows just after their own task ("then") and after {result["tasks"][last]} ("now").'
    caption += " Where a row is either right or wrong, those that are worse were right and are now wrong."
    if found.candidates > len(found.tasks):
        caption += f" These are the {len(found.tasks)} of {found.candidates} tasks whose score fell most."
    counts = [["task", "metric", "then", "now", "rows", "worse now", "better now"]]
    cards: dict[bool, dict[str, dict[str, str]]] = {kind: {} for kind in _KINDS}
    for index, changes in found.tasks.items():
        name = result["tasks"][index]
        scores = [text.number(result["matrix"][after][index]) for after in (index, last)]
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
            limit = f"At most {forgotten_rows.EXAMPLES} of each task."
            yield markup.paragraph(_KINDS[kind], limit) + markup.cards(examples)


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
