"""The table that ends a sweep: its finished runs side by side, with those that differ only by seed averaged."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from perdure.results.metrics import Score
from perdure.results.text import number, table

Run = tuple[Mapping[str, str], Mapping[str, Any]]  # the swept values, and result.json


def compare(runs: Sequence[Run]) -> str:
    keys = list(dict.fromkeys(key for swept, _ in runs for key in swept if key != "seed"))
    groups: dict[tuple[str, ...], list[Mapping[str, Any]]] = {}
    for swept, result in runs:
        groups.setdefault(tuple(swept.get(key, "-") for key in keys), []).append(result)
    rows = [[*keys, "runs", "average", "learning", "forgetting", "validation average", "skipped"]]
    for values, results in groups.items():
        test = [_spread([r["metrics"][name] for r in results]) for name in ("average", "learning", "forgetting")]
        validation = _spread([r["validation"]["metrics"]["average"] for r in results])
        skipped, taken = (sum(r["steps"][kind] for r in results) for kind in ("skipped", "taken"))
        rows.append([*values, str(len(results)), *test, validation, f"{skipped / max(1, skipped + taken):.1%}"])
    metrics = " and ".join(sorted({result["metric"] for _, result in runs}))
    several = ", mean ± standard deviation over seeds" if len(groups) < len(runs) else ""
    return f"Test {metrics}{several}. Choose between settings by the validation column.\n\n{table(rows, len(keys))}"


def _spread(values: Sequence[Score]) -> str:
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return number(None)
    return number(fmean(known)) + (f" ± {number(stdev(known))}" if len(known) > 1 else "")
