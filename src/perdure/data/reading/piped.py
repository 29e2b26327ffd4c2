"""Rows that arrive through a pipe: they can be read only once, and no file's name says their format."""

import io
import json
import re
from collections.abc import Sequence
from pathlib import Path, PosixPath
from typing import Any, Self

from perdure.data.reading.decoding import open_bytes
from perdure.data.reading.formats import grid
from perdure.data.reading.formats.delimited import first_rows_by_delimiter

_MAGIC = {b"PAR1": ".parquet", b"PK\x03\x04": ".xlsx"}
_IMAGE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0", re.DOTALL)
_JSON = re.compile(r'\s*(\{\s*"|\[\s*(\{\s*"|\[))')


class PipedFile(PosixPath):
    """Stands in for a file's path in the readers, and keeps its bytes in memory, so that no copy is left on disk."""

    content: bytes

    @classmethod
    def holding(cls, content: bytes, name: str = "standard input") -> Self:
        file = cls(name)
        file.content = content
        return file

    @property
    def parent(self) -> Any:
        """The folder in which the files that its rows name are looked for."""
        return Path()

    def open(self, *_: Any, **__: Any) -> Any:
        return io.BufferedReader(io.BytesIO(self.content))


def binary_format(path: Path) -> str | None:
    """The suffix that a file with these first bytes would have, with ".png" for any image. None for text."""
    with open_bytes(path) as file:
        start = file.read(16)
    return ".png" if _IMAGE.match(start) else _MAGIC.get(start[:4])


def text_format(text: str, path: Path, layouts: grid.Layouts, names: Sequence[str] | None, otherwise: str) -> str:
    """The suffix .json for JSON rows, .csv for a table with any delimiter, or `otherwise` if it is neither.

    `layouts` are the columns that would serve, and `names` those of a table that has no header.
    """
    if _JSON.match(text):
        return ".json"
    by_delimiter = first_rows_by_delimiter(text, path).values()
    is_spaced = ", " in text.lstrip().partition("\n")[0]  # as sentences are, and few headers
    for first, *others in ([cells for _, cells in numbered] for numbered in by_delimiter):
        is_rectangle = len(first) > 1 and all(len(cells) == len(first) for cells in others)
        if not grid.columns_missing(first, layouts) and (not is_spaced or (is_rectangle and others)):
            return ".csv"
        # A table that lacks the wanted column is to be refused for that, and not taken for sentences.
        has_header = others and not is_spaced and all(re.fullmatch(r"[^\W\d]\w*", cell) for cell in first)
        if is_rectangle and (has_header or (len(first) == len(names or ()) and not is_spaced)):
            return ".csv"
    return otherwise


def json_texts(text: str) -> list[str]:
    """The texts of a JSON list, or of lines that each hold one in quotes, as `jq` prints them. Otherwise none."""
    try:
        lines = filter(str.strip, text.split("\n"))
        values = json.loads(text) if text.lstrip().startswith("[") else [json.loads(line) for line in lines]
    except (ValueError, RecursionError):
        return []
    return values if all(isinstance(value, str) for value in values) else []
