"""A table of texts, and how a comparison's numbers and settings are written in one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from perdure.analysis.comparison import Group
from perdure.analysis.statistics import Estimate
from perdure.reporting import text

INTERVALS = "Mean ± half of its 95% t-interval over seeds."


@dataclass
class Table:
    caption: str
    rows: list[list[str]]  # the first is the header
    left: int  # how many columns are names, not numbers


def interval(estimate: Estimate) -> str:
    if estimate.mean is None or estimate.high is None:
        return text.number(estimate.mean)
    return f"{text.number(estimate.mean)} ± {text.number(estimate.high - estimate.mean)}"


def value_text(value: Any) -> str:
    """A setting as one would type it."""
    if isinstance(value, float):
        return f"{value:.10g}"
    return text.printable(
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str, ensure_ascii=False)
    )


def setting_cells(group: Group, keys: Sequence[str]) -> list[str]:
    """What a group's row starts with: its rank, and its value of each key."""
    return [str(group.rank), *(value_text(group.setting[key]) if key in group.setting else "-" for key in keys)]


def ranks(groups: Sequence[Group]) -> str:
    return ", ".join(f"#{group.rank}" for group in groups)
