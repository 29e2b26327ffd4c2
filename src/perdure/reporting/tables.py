"""A comparison as tables: for a terminal, in Markdown, in LaTeX and as CSV. Users' text stays text in each."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from perdure.analysis.comparison import FEWEST_SEEDS, Comparison, Group, Section
from perdure.analysis.statistics import LEVEL, Estimate
from perdure.errors import check_choice
from perdure.reporting import text


def _interval(estimate: Estimate) -> str:
    if estimate.mean is None or estimate.high is None:
        return text.number(estimate.mean)
    return f"{text.number(estimate.mean)} ± {text.number(estimate.high - estimate.mean)}"


def _score(name: str) -> Callable[[Group, str], str]:
    return lambda group, _: _interval(group.metrics[name])


def _cost(name: str, form: Callable[[float], str]) -> Callable[[Group, str], str]:
    return lambda group, _: "-" if (mean := group.metrics[name].mean) is None else form(mean)


COLUMNS: dict[str, Callable[[Group, str], str]] = {
    "n": lambda group, _: str(len(group.runs)),
    "validation": lambda group, metric: text.number(group.validation[metric].mean),
    **{name: _score(name) for name in ("average", "learning", "forgetting", "worst_case", "intransigence")},
    "backward": _score("backward_transfer"),
    "forward": _score("forward_transfer"),
    "seeds": lambda group, metric: " ".join(map(text.number, group.metrics[metric].values)),
    "parameters": _cost("trainable_parameters", "{:,.0f}".format),
    "state": _cost("state_bytes", text.size),
    "examples": _cost("stored_examples", "{:,.0f}".format),
    "time": _cost("train_seconds", "{:,.0f} s".format),
    "cpu_time": _cost("train_cpu_seconds", "{:,.0f} s".format),
    "memory": _cost("peak_memory_bytes", text.size),
    "gpu_memory": _cost("peak_gpu_memory_bytes", lambda count: text.size(count) if count else "-"),
    "skipped": _cost("skipped_share", "{:.1%}".format),
    "against": lambda group, _: f"#{d.baseline.rank}" if (d := group.difference) else "-",
    "difference": lambda group, _: _interval(d.estimate) if (d := group.difference) else "-",
    "p": lambda group, _: f"{d.p_holm:.2g}" if (d := group.difference) and d.p_holm is not None else "-",
    "verdict": lambda group, _: d.verdict if (d := group.difference) else "-",
}
_SCORES = ("n", "validation", "average", "learning", "forgetting", "worst_case", "skipped")
_MORE = ("backward", "forward", "intransigence", "parameters", "state", "examples", "time", "memory", "gpu_memory")
_TESTS = ("against", "difference", "p", "verdict")


@dataclass
class Table:
    caption: str
    rows: list[list[str]]  # the first is the header
    left: int  # how many columns are names, not numbers


def value_text(value: Any) -> str:
    """A setting as one would type it."""
    if isinstance(value, float):
        return f"{value:.10g}"
    return text.printable(
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str, ensure_ascii=False)
    )


def label(group: Group, keys: Sequence[str]) -> str:
    named = (value_text(v) if key == "method" else f"{key}={value_text(v)}" for key, v in group.shown(keys).items())
    return " ".join(named) or str(group.setting.get("method", "all runs"))


def heading(section: Section) -> str:
    tasks = section.result["tasks"]
    names = ", ".join(tasks if len(tasks) <= 6 else [*tasks[:5], f"and {len(tasks) - 5} more"])
    return text.printable(f"{text.metric_words(section.result['task_metrics'])} on {names}")


def tables(comparison: Comparison, section: Section, columns: Sequence[str] = ()) -> list[Table]:
    """Scores, costs and tests; or one table of the chosen `columns`. A column with nothing in it is left out."""
    for name in columns:
        check_choice("--columns", name, COLUMNS)
    metric, what = comparison.metric.replace("_", " "), heading(section)
    if len(comparison.sections) > 1:
        what += f" (data {min(section.result['environment']['data'].values())[:8]})"
    captions = {
        f"Test {what}, ranked by the validation {metric}. Mean ± half of its 95% t-interval over seeds.": columns
        or _SCORES,
        "Transfer and cost.": () if columns else _MORE,
        f"Test {metric} less the baseline's, paired by seed. p is Holm-corrected.": () if columns else _TESTS,
    }
    made = []
    for caption, names in captions.items():
        groups = [group for group in section.groups if group.difference or names is not _TESTS]
        cells = {name: [COLUMNS[name](group, comparison.metric) for group in groups] for name in names}
        if filled := {name: column for name, column in cells.items() if set(column) - {"-"}}:
            rows = [["#", *section.keys, *(name.replace("_", " ") for name in filled)]]
            for group, *values in zip(groups, *filled.values(), strict=True):
                keys = (value_text(group.setting[key]) if key in group.setting else "-" for key in section.keys)
                rows.append([str(group.rank), *keys, *values])
            made.append(Table(caption, rows, 1 + len(section.keys)))
    return made


def notes(comparison: Comparison) -> list[str]:
    lines = []
    if len(comparison.sections) > 1:
        lines.append("These runs are on different source data or tasks, so they are not pooled or ranked together.")
    differences = [group.difference for section in comparison.sections for group in section.groups if group.difference]
    if few := sum(len(difference.seeds) < FEWEST_SEEDS for difference in differences):
        which = "the difference is" if len(differences) == 1 else f"{few} of the {len(differences)} differences are"
        lines.append(
            f"Too few seeds to tell whether {which} real: that takes {FEWEST_SEEDS} in common, and 5 is better."
        )
    if any(d.verdict == "cannot tell" and (d.estimate.p_value() or 1) < 1 - LEVEL for d in differences):
        lines.append("Some differences would pass alone, but not among this many tests. Add seeds, or compare fewer.")
    if any(len({run.rules_versions for run in group.runs}) > 1 for s in comparison.sections for group in s.groups):
        lines.append("Some runs that are pooled differ in their rules_version, which may have changed their results.")
    return lines


def warnings(comparison: Comparison) -> list[str]:
    """Each warning of the runs once, with the settings that had it."""
    lines = []
    for section in comparison.sections:
        had: dict[str, list[int]] = {}
        for group in section.groups:
            for message in group.warnings:
                had.setdefault(message, []).append(group.rank)
        for message, ranks in had.items():
            named = ", ".join(f"#{rank}" for rank in ranks[:10]) + ("…" if len(ranks) > 10 else "")
            who = f" for {named}" if len(ranks) < len(section.groups) else ""
            where = f" on {heading(section).partition(' on ')[2]}" if len(comparison.sections) > 1 else ""
            lines.append(f"Warning{who}{where}: {text.printable(message)}")
    return lines


def left_out(comparison: Comparison) -> list[Table]:
    rows = [[text.printable(str(cell)) for cell in vars(run).values()] for run in comparison.skipped]
    header = ["folder", "status", "reason"]
    return [Table(f"Runs that are not in the tables: {len(rows)}.", [header, *rows], 3)] if rows else []


def _document(
    comparison: Comparison, columns: Sequence[str], form: Callable[[Table], str], line: Callable[[str], str]
) -> str:
    parts = [form(table) for section in comparison.sections for table in tables(comparison, section, columns)]
    return (
        "\n\n".join([*parts, *map(line, [*notes(comparison), *warnings(comparison)]), *map(form, left_out(comparison))])
        + "\n"
    )


def plain(comparison: Comparison, columns: Sequence[str] = ()) -> str:
    return _document(comparison, columns, lambda table: f"{table.caption}\n\n{text.table(table.rows, table.left)}", str)


def markdown(comparison: Comparison, columns: Sequence[str] = ()) -> str:
    def escaped(cell: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cell)

    def form(table: Table) -> str:
        header, *body = (list(map(escaped, row)) for row in table.rows)
        rule = ["---" if column < table.left else "---:" for column in range(len(header))]
        return "\n".join([escaped(table.caption), "", *(f"| {' | '.join(row)} |" for row in (header, rule, *body))])

    return _document(comparison, columns, form, escaped)


_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "[": "{[}", "]": "{]}"}
)


def latex(comparison: Comparison, columns: Sequence[str] = ()) -> str:
    def form(table: Table) -> str:
        header, *body = (" & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in table.rows)
        alignment = "l" * table.left + "r" * (len(table.rows[0]) - table.left)
        opening = [r"\begin{table}", r"\centering", rf"\caption{{{table.caption.translate(_LATEX)}}}"]
        tabular = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([*opening, *tabular, r"\end{tabular}", r"\end{table}"])

    return "% Needs \\usepackage{booktabs}.\n" + _document(comparison, columns, form, lambda line: f"% {line}")


def records(comparison: Comparison) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """One for each group, at full precision; and one for each run that was left out."""
    content = comparison.as_json()
    settings, rows = {tuple(group["config"]): None for group in content["groups"]}, []
    for group in content["groups"]:
        row = {"rank": group["rank"], **dict.fromkeys(key for other in settings for key in other)}
        row |= {key: v if type(v) in (int, float) else value_text(v) for key, v in group["config"].items()}
        row |= {"n": group["n"], "data": group["data"], "tasks": ", ".join(content["data"][group["data"]]["tasks"])}
        estimates = {f"validation_{comparison.metric}": group["validation"][comparison.metric], **group["metrics"]}
        for name, estimate in (estimates | {"difference": group["difference"] or {}}).items():
            row |= {f"{name}_{part}": estimate.get(part) for part in ("mean", "low", "high")}
        row |= {key: (group["difference"] or {}).get(key) for key in ("baseline", "p", "p_holm", "verdict")}
        rows.append(
            row | {"runs": " ".join(group["runs"]), "status": "finished", "warnings": " ".join(group["warnings"])}
        )
    return rows, [
        {"runs": run["folder"], "status": run["status"], "reason": run["reason"]} for run in content["skipped"]
    ]


def as_csv(comparison: Comparison) -> str:
    rows = [row for kind in records(comparison) for row in kind]
    names = list(dict.fromkeys(name for row in rows for name in row))
    output = io.StringIO()
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(output).writerows(map(_inert, line) for line in lines)
    return output.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet runs a text that starts like a formula, quoted or not."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
