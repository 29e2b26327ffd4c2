"""The records of CSV and TSV files as spreadsheets and people write them. Every cell stays text."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from perdure.errors import InputError
from perdure.tasks.reading.columns import Header
from perdure.tasks.reading.decoding import MAX_ROW_CHARACTERS, detect_encoding, lines, too_long
from perdure.tasks.reading.json_records import Record

_DELIMITERS = ",;\t|"
_TITLE_LINES = 50  # how far down the header may be
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def delimited(path: Path, layouts: list[dict[str, str]], check: Callable[[Header, str], object]) -> Iterator[Record]:
    """The header is the first line that has the wanted columns under some delimiter, which settles that too.

    `check` is given the header, or the line most like one, and raises if it will not do.
    """
    encoding = detect_encoding(path)
    candidates = []
    for number, line in enumerate(islice(lines(path, encoding), _TITLE_LINES), start=1):
        for delimiter in _DELIMITERS if line.strip() else "":
            with suppress(csv.Error):
                header = Header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t")))
                missing = min(len(header.missing(layout)) for layout in layouts)
                candidates.append((missing, number, -len(header.names), delimiter, header))
    if not candidates:
        return
    _, start, _, delimiter, header = min(candidates, key=lambda candidate: candidate[:3])
    check(header, f"{path}, line {start}")
    names = header.names
    width = max(position for position, name in enumerate(names, start=1) if name.strip())

    def body() -> Iterator[str]:
        return islice(lines(path, encoding), start, None)

    # Many TSV files quote nothing, and a quote that opens a text there must not swallow the lines after it.
    if delimiter == "\t" and all(line.count("\t") == len(names) - 1 for line in body() if line.strip()):
        rows: Iterable[tuple[int, list[str]]] = enumerate(map(_split_tabs, body()), start=start + 1)
    else:
        rows = _quoted_rows(body(), delimiter, path, start)
    for number, row in rows:
        if row == names or not any(map(str.strip, row)):  # a header comes again where files were joined
            continue
        if any(map(str.strip, row[width:])):
            raise InputError(
                f"{path}, line {number}: {len(row)} fields, but the header has {width}. "
                f"Put double quotes round a text that holds {delimiter!r}."
            )
        yield number, dict(zip(names, [*row, *[""] * len(names)], strict=False))


def _split_tabs(line: str) -> list[str]:
    fields = line.rstrip("\n").split("\t")
    return [quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(field)) else field for field in fields]


def _quoted_rows(body: Iterable[str], delimiter: str, path: Path, start: int) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    # The strict reader objects even to spaces after a closing quote, so those are taken off first.
    padded = re.compile(rf'(?<!")("(?:"")*) +(?=\n?\Z|{re.escape(delimiter)})')
    reader = csv.reader(_tidied(body, padded), delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
    number = start + 1
    try:
        for row in reader:
            yield number, row
            number = start + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{path}, line {number} (is a quote left open?)") from None
        raise InputError(
            f"{path}, line {number}: a double quote is left open or out of place ({error}). "
            'Inside a quoted text, write each " twice.'
        ) from None


def _tidied(body: Iterable[str], padded: re.Pattern[str]) -> Iterator[str]:
    return (padded.sub(r"\1", line) if '" ' in line else line for line in body)
