"""Sparing users Hydra's quoting rules where a value can only be a path or a template."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PATH_KEYS = ("out", "data_dir", "init_from", "benchmark.path", "model.name", "adapter.init")


def quoted(overrides: Iterable[str]) -> list[str]:
    """Hydra reads "runs/007" as text but "007" as 7, and cannot read a job's folder, with its "=" and ",", at all."""
    lines = []
    for line in overrides:
        key, _, value = line.partition("=")
        is_path = key == "out" or (key in PATH_KEYS and ("," not in value or _exists(value)))
        is_template = (key == "benchmark.prompt" or key.endswith("_column")) and "{" in value
        plain = value not in ("", "null") and value[0] not in "'\"" and not re.fullmatch(r"(glob|choice)\(.*\)", value)
        lines.append(f"{key}={literal(value)}" if plain and (is_path or is_template) else line)
    return lines


def literal(value: Any) -> str:
    """`value` in Hydra's override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(literal, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, str):
        # Backslashes are special only before a quote, the closing one included.
        return "'" + re.sub(r"(\\*)('|\Z)", lambda m: 2 * m[1] + "\\" * len(m[2]) + m[2], value) + "'"
    return json.dumps(value)


def _exists(value: str) -> bool:
    try:
        return Path(value).expanduser().exists()
    except OSError:  # a long list of values is too long to be a name
        return False
