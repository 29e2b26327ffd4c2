"""`report.html`: a run's result as one page that needs no network and no script."""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from perdure.results.metrics import Score
from perdure.results.text import facts, metric_rows, number, score_rows

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; max-width: 70rem; padding: 0 1rem; color: #1b1f24 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .35rem .7rem; text-align: right; border: 1px solid #fff }
th { font-weight: 600; white-space: nowrap }
th:first-child { text-align: left }
h2 { font-size: 1.1rem; margin-top: 2rem }
div { overflow-x: auto }
"""


def render(result: Mapping[str, Any], title: str) -> str:
    rows = score_rows(result)
    scores = [score for _, row in rows for score in row if score is not None]
    # Accuracies are shaded on their own scale, so that a difference of a point does not look like a cliff.
    low, high = (0.0, 1.0) if result["higher_is_better"] else (max(scores, default=0.0), 0.0)

    def cell(score: Score) -> str:
        if score is None:
            return "<td>-</td>"
        good = (score - low) / (high - low) if high != low else 1.0
        ink = "#fff" if good > 0.7 else "inherit"
        return f'<td style="background: hsl(208 70% {97 - 62 * good:.0f}%); color: {ink}">{number(score)}</td>'

    header = _header(["after", *(str(j + 1) for j in range(len(result["tasks"])))])
    matrix = "".join(f"<tr><th>{escape(name)}</th>{''.join(map(cell, row))}</tr>" for name, row in rows)
    metrics = "".join(f"<tr><th>{n}</th><td>{a}</td><td>{b}</td></tr>" for n, a, b in metric_rows(result))
    notes = [
        f"Status: {result['status']}. {result.get('error', '')}",
        f"Seed: {result['seed']}.",
        *facts(result),
    ]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{_STYLE}</style>
<h1>{escape(title)}</h1>
<h2>Test {escape(result["metric"])} on each task (columns) after training each task (rows)</h2>
<div><table>{header}{matrix}</table></div>
<h2>Metrics</h2>
<table>{_header(["", "test", "validation"])}{metrics}</table>
<h2>Run</h2>
<p>{"<br>".join(map(escape, notes))}</p>
</html>
"""


def _header(cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<th>{escape(cell)}</th>" for cell in cells) + "</tr>"
