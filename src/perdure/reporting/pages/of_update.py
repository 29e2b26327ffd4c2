"""An update's page opens with whether anything got worse, and where."""

from collections.abc import Iterator, Mapping
from typing import Any

from perdure.reporting import of_update
from perdure.reporting.cells import ReportTable
from perdure.reporting.pages import markup
from perdure.storage import predictions
from perdure.storage.folder import RunFolder

_IN_VIEW = 12  # rows of a table, before the others are folded away
_MOST_ROWS = 1000
_TEXT_WIDTH = 300


def verdict(folder: RunFolder, result: Mapping[str, Any]) -> Iterator[str]:
    if "updated_with" not in result or result["status"] not in ("finished", "refused"):
        return
    if not (gate := result.get("gate")):
        advice = "To score labelled rows of your own before and after, give perdure update a gate.path."
        yield markup.banner("unchecked", "Not checked: earlier answers may have got worse.", advice)
        return
    kept = "" if gate["passed"] else "Its model was not kept, and the run that it updated is as it was."
    yield markup.banner(result["status"], of_update.headline(gate), *of_update.facts(gate), kept)
    if worse := of_update.worse_labels(gate):
        yield _section(f"Labels that got worse: {len(worse):,}", ReportTable("", of_update.label_rows(gate, worse), 1))
    if wrong := list(predictions.read(folder.newly_wrong).values()):
        order = {label: at for at, label in enumerate(worse)}
        wrong.sort(key=lambda row: order.get(str(row["target"]), len(order)))
        caption = f"The first {_MOST_ROWS:,}. {folder.newly_wrong.name} has all." * (len(wrong) > _MOST_ROWS)
        rows = of_update.wrong_rows(wrong[:_MOST_ROWS], _TEXT_WIDTH)
        yield _section(f"Rows that became wrong: {len(wrong):,}", ReportTable(caption, rows, 4))
    if labels := gate["by_label"]:
        every = markup.table(ReportTable("", of_update.label_rows(gate, labels), 1))
        yield markup.folded(f"All {len(labels):,} labels of {gate['file']}", every)


def tasks(result: Mapping[str, Any]) -> Iterator[str]:
    """Those that it has added. The earlier ones have no rows left, so there are no curves over the tasks."""
    if len(result["matrix"]) == len(result["tasks"]) and (rows := of_update.task_rows(result))[1:]:
        yield markup.table(ReportTable("Scores on the new rows that were held out.", rows, 2))


def _section(title: str, content: ReportTable) -> str:
    return markup.heading(title) + markup.long_table(content, _IN_VIEW, f"{len(content.rows) - 1 - _IN_VIEW:,} more")
