"""Lists in the cells of a CSV file or a sheet, which can hold them only as text."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

# A quoted text or the end of an object, and any white space between that and another.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?""")


def as_list(cell: Any) -> list[Any] | None:
    """The list that a cell is, or that it spells as JSON or as pandas prints one. None for any other cell."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", '"[')):
        for parse in (json.loads, _python_list):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell.strip()) if isinstance(cell, str) else cell
    return cell if isinstance(cell, list) else None


def _python_list(text: str) -> Any:
    """NumPy prints an array without commas, and Python would read its texts as one."""
    with warnings.catch_warnings(action="ignore"):  # of backslashes in a text that only looks like a list
        return ast.literal_eval(_ITEM.sub(lambda item: f"{item[1]}," if item[2] else item[1], text))
