"""From rows of cells, as a CSV file, a sheet or a JSON list of lists has them, to records by column name."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from perdure.data.reading.columns import Header, MissingColumn, column_names
from perdure.system.errors import InputError

TITLE_LINES = 50  # how far down the header may be

Layouts = list[dict[str, str]]
Record = tuple[int, dict[str, Any]]  # a line's or a row's number, and its cells by column name
Row = tuple[int, Sequence[Any]]


def header_of(cells: Sequence[Any]) -> Header:
    return Header("" if cell is None else str(cell) for cell in cells)


def columns_missing(cells: Sequence[Any], layouts: Layouts) -> float:
    """How many wanted columns this row would lack as a header."""
    return min(map(header_of(cells).distance, layouts))


def find_header(
    first_rows: Sequence[Row], layouts: Layouts, names: Sequence[str] | None, where: str
) -> tuple[int, Header]:
    """The first row that has the wanted columns, and its number. If none has, `names` and 0.

    `where` is the file and its unit, as in "train.csv, line".
    """
    number, cells = min(first_rows, key=lambda row: columns_missing(row[1], layouts))
    header, place = header_of(cells), f"{where} {number}"
    if names is not None and columns_missing(cells, layouts):
        number, header, place = 0, Header(names), "benchmark.columns"
    try:
        header.resolve(header.choose(layouts, place), place)
    except MissingColumn as error:
        if not number or any(header.find(name) for layout in layouts for name in column_names(layout)):
            raise
        remedy = "name its columns in order, as in benchmark.columns=[label,text]."
        if _looks_like_data(cells, [other for at, other in first_rows if at > number]):
            raise InputError(
                f"{place}: there is no column '{error.name}', and this looks like a row of data, so the header is "
                f"missing. Add one, or {remedy}"
            ) from None
        raise InputError(f"{error} If the header is missing, {remedy}") from None
    # Names that are too few or too many for the table would land on the wrong columns.
    if not number and all(len(header.names) not in (len(cells), _width(cells)) for _, cells in first_rows):
        number, cells = first_rows[0]
        raise InputError(
            f"{where} {number}: {len(cells)} fields, but benchmark.columns names {len(header.names)}. Name them all."
        )
    return number, header


def keyed(
    rows: Iterable[Row], header: Header, layouts: Layouts, where: str, advice: str = "", new_headers: bool = True
) -> Iterator[Record]:
    """The rows below a header. Where files were joined, a header comes again, and names the columns from there on.

    `advice` ends the error for a row with too many cells. Without `new_headers`, only an exact repeat is a header.
    """
    wanted = {name.strip().casefold() for name in column_names(header.choose(layouts, where))}
    names, width = header.names, _width(header.names)
    for number, cells in rows:
        if cells == names or not any(map(_is_filled, cells)):
            continue
        if new_headers and _is_another_header(cells, wanted, names):
            names = header_of(cells).names
            width = _width(names)
            continue
        if any(map(_is_filled, cells[width:])):
            raise InputError(f"{where} {number}: {len(cells)} fields, but the header has {width}. {advice}".strip())
        yield number, dict(zip(names, [*cells, *[""] * len(names)], strict=False))


def grid_records(rows: Sequence[Row], layouts: Layouts, names: Sequence[str] | None, where: str) -> Iterator[Record]:
    """The records of rows that are already divided into cells."""
    filled = [row for row in rows if any(map(_is_filled, row[1]))]
    if filled:
        start, header = find_header(filled[:TITLE_LINES], layouts, names, where)
        yield from keyed((row for row in filled if row[0] > start), header, layouts, where)


def _is_filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def _width(cells: Sequence[Any]) -> int:
    return max((position for position, cell in enumerate(cells, start=1) if _is_filled(cell)), default=0)


def _is_another_header(cells: Sequence[Any], wanted: set[str], names: Sequence[str]) -> bool:
    spelled = {cell.strip().casefold() for cell in cells if isinstance(cell, str) and len(cell) < 200}
    if not wanted <= spelled:
        return False
    # One wanted name alone could be a row's own text.
    return len(wanted) > 1 or spelled == {name.strip().casefold() for name in names}


def _looks_like_data(cells: Sequence[Any], below: Sequence[Sequence[Any]]) -> bool:
    """Column names are not numbers or sentences, and do not come again in their own column."""
    for position, cell in enumerate(header_of(cells).names):
        repeated = any(list(other[position : position + 1]) == [cell] for other in below)
        if cell.strip() and (repeated or len(cell.split()) > 4 or re.fullmatch(r"\s*-?[\d.]+\s*", cell)):
            return True
    return False
