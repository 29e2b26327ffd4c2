"""An update's tasks and the verdict of its gate, in words and tables. `gate` is that of result.json."""

from collections.abc import Iterable, Mapping
from typing import Any

from perdure.reporting.text import metric_words, number, printable, table

_LINES = 10  # of each table, in a terminal
_TEXT_WIDTH = 60


def task_rows(result: Mapping[str, Any]) -> list[list[str]]:
    """The tasks that had rows, as a matrix of all months would be nearly empty."""
    rows = [["task", "metric", "rows learned", "test rows", "test", "validation"]]
    scores = zip(result["matrix"][-1], result["validation"]["matrix"][-1], strict=True)
    for task, metric, (test, validation) in zip(result["tasks"], result["task_metrics"], scores, strict=True):
        if task in result["updated_with"]:
            own = result["rows"][task]
            counts = [f"{own['train'] + result.get('held_out_learned', {}).get(task, 0):,}", f"{own['test']:,}"]
            rows.append([printable(task), metric_words([metric]), *counts, number(test), number(validation)])
    return rows


def headline(gate: Mapping[str, Any]) -> str:
    before, after, metric = gate["before"], gate["after"], gate["metric"]
    verb = "rose" if after > before else "fell"
    change = f"stayed at {number(after)}" if after == before else f"{verb} from {number(before)} to {number(after)}"
    verdict = "Passed" if gate["passed"] else "Refused"
    return f"{verdict}: {metric}{' on the earlier labels' * bool(gate['by_label'])} {change}."


def facts(gate: Mapping[str, Any]) -> list[str]:
    lines = [
        f"Of those {gate['rows']:,} rows of {printable(gate['file'])}, {gate['newly_wrong']:,} became wrong and "
        f"{gate['newly_right']:,} became right. gate.max_drop allows a fall of {gate['max_drop']:g}."
    ]
    if (new := gate.get("new_labels")) and new["rows"]:
        lines.append(f"On its {new['rows']:,} rows with new labels, the {gate['metric']} is {number(new['after'])}.")
    return lines


def worse_labels(gate: Mapping[str, Any]) -> list[str]:
    """Those that have lost the most rows come first."""
    changes = {
        label: (own["after"] - own["before"]) * own["rows"]
        for label, own in gate["by_label"].items()
        if own["before"] is not None and own["after"] < own["before"]
    }
    return sorted(changes, key=changes.__getitem__)


def label_rows(gate: Mapping[str, Any], labels: Iterable[str]) -> list[list[str]]:
    """A table, header first."""
    rows = [["label", "rows", "before", "after", "became wrong"]]
    for label in labels:
        own = gate["by_label"][label]
        before = "unknown" if label in gate["unknown_labels"] else "new" if own["before"] is None else None
        cells = [f"{own['rows']:,}", before or number(own["before"]), number(own["after"]), f"{own['newly_wrong']:,}"]
        rows.append([printable(label), *cells])
    return rows


def wrong_rows(newly_wrong: Iterable[Mapping[str, Any]], width: int) -> list[list[str]]:
    """A table of the lines of newly_wrong.jsonl, header first. Each cell is cut to `width` characters."""

    def cell(value: str | list[str]) -> str:
        text = printable(value if isinstance(value, str) else ", ".join(value) or "none")
        return text if len(text) <= width else f"{text[: width - 1]}…"

    rows = [[cell(row[key]) for key in ("place", "target", "after", "input")] for row in newly_wrong]
    return [["where", "right answer", "answer now", "input" if any(row[-1] for row in rows) else ""], *rows]


def describe(gate: Mapping[str, Any], newly_wrong: list[dict[str, Any]]) -> str:
    parts = ["\n".join([headline(gate), *facts(gate)])]
    if worse := worse_labels(gate):
        parts.append(f"{_first('labels that got worse', len(worse))}\n{table(label_rows(gate, worse[:_LINES]))}")
    if newly_wrong:
        rows = wrong_rows(newly_wrong[:_LINES], _TEXT_WIDTH)
        parts.append(f"{_first('rows that became wrong', len(newly_wrong))}\n{table(rows, 4)}")
    return "\n\n".join(parts)


def _first(things: str, count: int) -> str:
    return f"The {things}" if count <= _LINES else f"{_LINES} of the {count:,} {things}; the report has more"
