"""A model's answers to the rows of a split, as JSON Lines. `result.json` has their format, as `predictions_format`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from perdure.storage.files import readable_json, write_atomically

FORMAT = 1


def write(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_atomically(path, "".join(f"{readable_json(row)}\n" for row in rows))


def read(path: Path) -> dict[int, dict[str, Any]]:
    """By `row`. Empty if the file is missing or damaged."""
    try:
        with path.open("rb") as file:
            return {int(row["row"]): row for row in map(json.loads, file)}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
