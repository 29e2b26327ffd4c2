"""Files named .txt that hold rows, and not a text to model: fastText's labelled lines, a list of images, or a table."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from perdure.data.reading.columns import Columns
from perdure.data.reading.decoding import lines
from perdure.data.reading.formats import grid
from perdure.data.reading.formats.delimited import first_rows_by_delimiter
from perdure.data.reading.formats.grid import Record
from perdure.data.reading.formats.pictures import IMAGE_NAME
from perdure.system.errors import InputError
from perdure.system.warning_log import warn

_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
_LISTED_IMAGE = re.compile(rf"({IMAGE_NAME.pattern})(?:[\s,;]+(.*))?", re.IGNORECASE)
_LOOKED_AT = 1 << 16  # characters at the file's start
_FEWEST_LINES = 5  # in which a pattern is no accident


def format_of(text: str, path: Path, columns: Columns) -> str | None:
    """For rows, "fasttext", "images", ".jsonl" or ".csv". For plain text None."""
    if columns.label is None:
        return None
    start = text[:_LOOKED_AT]
    first = list(islice(filter(str.strip, start.splitlines()), grid.TITLE_LINES))
    layouts = columns.text_layouts()
    headers = (cells for rows in first_rows_by_delimiter(start, path).values() for _, cells in rows[:1])
    found = None
    if 2 * sum(bool(_LABEL.search(line)) for line in first) > len(first):
        found = "fasttext"
    elif first and all(line.lstrip().startswith('{"') for line in first):
        found = ".jsonl"
    elif columns.names is not None or any(not grid.columns_missing(cells, layouts) for cells in headers):
        found = ".csv"
    elif columns.rules_version >= 3 and 2 * sum(map(_lists_an_image, first)) > len(first):
        found = "images"
    if found and columns.rules_version > 1:
        return found
    if found or _has_a_column_of_labels(first):
        if columns.rules_version >= 3:
            raise InputError(
                f"{path} looks like labelled rows, but has no header. Name its columns, as in "
                "benchmark.columns=[text,label]. If it is plain text to model, set benchmark.label_column=null."
            )
        warn(f"{path} looks like labelled rows, and is modelled as plain text.")
    return None


def fasttext_records(text: str, path: Path) -> Iterator[Record]:
    """Each line is a text with one word `__label__NAME` in it, usually first."""
    for number, line in enumerate(lines(text, path), start=1):
        if line.strip():
            labels = _LABEL.findall(line)
            if len(labels) > 1:
                raise InputError(f"{path}, line {number}: {len(labels)} labels. A row can have only one.")
            yield number, {"text": without_fasttext_label(line), "label": "".join(labels).rstrip(",")}


def image_list_records(text: str, path: Path) -> Iterator[Record]:
    """Each line is the path of an image and then its label, as Caffe has them."""
    for number, line in enumerate(lines(text, path), start=1):
        if listed := _LISTED_IMAGE.fullmatch(line.strip()):
            yield number, {"image": listed[1], "label": listed[2]}
        elif line.strip():
            raise InputError(f"{path}, line {number}: like the other lines, it must give an image's file and a label.")


def _lists_an_image(line: str) -> bool:
    listed = _LISTED_IMAGE.fullmatch(line.strip())
    return listed is not None and len(line.split()) <= 5


def without_fasttext_label(line: str) -> str:
    """fastText's own examples set the label off by a comma, which goes with it."""
    return _LABEL.sub("", line).strip().removeprefix(", ") if _LABEL.search(line) else line


def _has_a_column_of_labels(first: list[str]) -> bool:
    """Whether every line begins, or every line ends, with one of a few short words that a delimiter sets off."""
    for delimiter in "\t;,|":
        rows = [line.strip().split(delimiter) for line in first]
        if len(rows) >= _FEWEST_LINES and all(len(row) > 1 for row in rows):
            for cells in ({row[0].strip() for row in rows}, {row[-1].strip() for row in rows}):
                if 1 < len(cells) <= len(rows) // 2 and all(0 < len(cell.split()) <= 2 for cell in cells):
                    return True
    return False
