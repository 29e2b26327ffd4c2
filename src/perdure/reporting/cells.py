"""A table of texts, and how a comparison's numbers and settings are written in one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from perdure.analysis.groups import Group, Section
from perdure.analysis.statistics import Estimate
from perdure.reporting import text


@dataclass
class Table:
    caption: str
    rows: list[list[str]]  # the first is the header
    left: int  # how many columns are names, not numbers


def interval(estimate: Estimate, sd: bool = False) -> str:
    if estimate.mean is None or estimate.high is None:
        return text.number(estimate.mean)
    return f"{text.number(estimate.mean)} ± {text.number(estimate.sd if sd else estimate.high - estimate.mean)}"


def spread_words(groups: Sequence[Group], sd: bool) -> str:
    """What follows a ±."""
    over = "seeds and class orders" if any(group.has_class_orders for group in groups) else "seeds"
    return f"Mean ± {'the sample standard deviation' if sd else 'half of its 95% t-interval'} over {over}."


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


def label(group: Group, keys: Sequence[str]) -> str:
    named = (value_text(v) if key == "method" else f"{key}={value_text(v)}" for key, v in group.shown(keys).items())
    return " ".join(named) or str(group.setting.get("method", "all runs"))


def short_name(group: Group, section: Section) -> str:
    """Short enough for a legend: only what tells it from others of its method, and a key's last word for the key."""
    kin = [other for other in section.groups if other.setting.get("method") == group.setting.get("method")]
    keys = [key for key in section.keys if key == "method" or any(o.shown([key]) != group.shown([key]) for o in kin)]
    name, ends = label(group, keys), [key.rpartition(".")[2] for key in keys]
    for key, end in zip(keys, ends, strict=True):
        name = name.replace(f"{key}=", f"{end}=") if ends.count(end) == 1 and end != "seed" else name
    return name
