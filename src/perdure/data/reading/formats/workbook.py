"""The records of an Excel workbook. A formula counts as the value that was saved with it."""

import datetime
import io
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from perdure.data.reading.decoding import open_bytes
from perdure.data.reading.formats import grid
from perdure.data.reading.formats.grid import Layouts, Record, Row
from perdure.system.errors import InputError
from perdure.system.warning_log import warn

SUFFIXES = (".xlsx", ".xlsm")


def workbook_records(path: Path, layouts: Layouts, names: Sequence[str] | None, sheet: str | None) -> Iterator[Record]:
    """Of the named sheet, or of the only one that has the wanted columns."""
    found = sheets(path)
    if sheet is None and len(found) > 1:
        sheet = _sheet_with_the_table(path, found, layouts)
    if found:
        where = f"{path}, row" if sheet is None else f"{path}, sheet '{sheet}', row"
        yield from grid.grid_records(found[sheet or next(iter(found))], layouts, names, where)


def sheets(path: Path) -> dict[str, list[Row]]:
    """The rows of each visible sheet that is not empty."""
    import openpyxl

    with open_bytes(path) as file:
        content = io.BytesIO(file.read())
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not know
            book = openpyxl.load_workbook(content, read_only=True, data_only=True)
            found = {sheet.title: _rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except Exception as error:  # the zip and XML readers under it share no base class
        raise InputError(f"{path} is not a readable workbook ({error}). Save it again as .xlsx or CSV.") from None
    return {title: rows for title, rows in found.items() if rows}


def _sheet_with_the_table(path: Path, found: dict[str, list[Row]], layouts: Layouts) -> str:
    missing = {
        title: min(grid.columns_missing(cells, layouts) for _, cells in rows[: grid.TITLE_LINES])
        for title, rows in found.items()
    }
    fitting = [title for title, count in missing.items() if not count]
    if len(fitting) > 1:
        raise InputError(
            f"{path} has a table in both the sheets '{fitting[0]}' and '{fitting[1]}'. Keep one in each file, or "
            "name the sheets train and test."
        )
    chosen = min(missing, key=missing.__getitem__)
    warn(f"{path}: only the sheet '{chosen}' is read, and not {', '.join(repr(t) for t in found if t != chosen)}.")
    return chosen


def _rows(sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # some programs store a wrong size, which would cut the sheet short
    rows = ((number, list(map(_text, cells))) for number, cells in enumerate(sheet.iter_rows(), start=1))
    return [(number, cells) for number, cells in rows if any(map(str.strip, cells))]


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or cell.data_type == "e":  # an error such as #N/A is no value
        return ""
    if isinstance(value, str):
        return unescape(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that Excel keeps, and 1 for 1.0
    return str(value)
