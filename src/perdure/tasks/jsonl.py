"""Reading a JSON Lines file of labelled texts into a cached, memory-mapped `datasets` table."""

import gzip
import hashlib
import io
import json
import logging
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import charset_normalizer

from perdure.errors import InputError, suggest

log = logging.getLogger(__name__)

# Part of the cache key. Raise it whenever the same bytes would be read as other rows.
_READER_VERSION = 1


@dataclass(frozen=True)
class Columns:
    text: str = "text"
    pair: str = "text_pair"  # used where a file has it
    label: str = "label"


def read_table(path: Path, columns: Columns) -> Any:
    """A datasets.Dataset of `text`, `text_pair` (null for single texts), `label` and the `line` of each row.

    The lines are parsed here, as the library's own JSON loader turns labels such as "2024-01-01" into other
    types and cannot say which line is broken.
    """
    import datasets

    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    digest.update(repr((_READER_VERSION, columns)).encode())
    types = {"text": "string", "text_pair": "string", "label": "string", "line": "int64"}
    bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        return datasets.Dataset.from_generator(
            lambda: _rows(path, columns),
            features=datasets.Features({name: datasets.Value(kind) for name, kind in types.items()}),
            fingerprint=f"perdure-{digest.hexdigest()[:32]}",
        )
    except datasets.exceptions.DatasetGenerationError as error:
        if isinstance(error.__cause__, InputError):
            raise error.__cause__ from None
        raise
    finally:
        if bars:
            datasets.enable_progress_bars()


def _rows(path: Path, columns: Columns) -> Iterator[dict[str, Any]]:
    paired = None
    for line, record in _records(path):
        where = f"{path}, line {line}"
        pair = _cell(record, columns.pair, where, required=False)
        if paired is not None and paired != (pair is not None):
            raise InputError(f"{where}: some rows have '{columns.pair}' and some do not. Give it to all or none.")
        paired = pair is not None
        text, label = _cell(record, columns.text, where), _cell(record, columns.label, where)
        yield {"text": text, "text_pair": pair, "label": label, "line": line}
    if paired is None:
        raise InputError(f'{path} has no rows. Each line should be like {{"text": "…", "label": "…"}}.')


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, content in enumerate(io.StringIO(_text(path), newline=None), start=1):
        if not content.strip():
            continue
        try:
            # Numbers keep their spelling, so the labels 1 and "1" are one class and 1.10 is not 1.1.
            record = json.loads(content, parse_int=str, parse_float=str, parse_constant=lambda _: None)
        except (json.JSONDecodeError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else "nested too deeply"
            raise InputError(
                f"{path}, line {line}: not valid JSON ({cause}). Each line must hold one whole object."
            ) from None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {line}: each line must hold one JSON object, in braces.")
        yield line, record


def _text(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file ({error}). Copy or compress it again.") from None
    # The high threshold turns the library's guesses about language off: any valid Unicode reading wins.
    readings = charset_normalizer.from_bytes(
        data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100, preemptive_behaviour=False
    )
    if not readings:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    reading = min(readings, key=lambda candidate: candidate.encoding == "cp1252")
    if reading.encoding == "cp1252":
        log.warning("%s is not UTF-8, and is read as Windows-1252.", path)
    return str(reading)


def _cell(record: dict[str, Any], column: str, where: str, required: bool = True) -> str | None:
    keys = [column] if column in record else [k for k in record if k.strip().casefold() == column.casefold()]
    if len(keys) != 1 and required:
        raise InputError(
            f"{where}: there is no column '{column}'. {suggest(column, record)} "
            "Name your columns with benchmark.text_column and benchmark.label_column."
        )
    value = record[keys[0]] if keys else None
    if isinstance(value, list | dict):
        raise InputError(f"{where}: '{column}' holds a list or an object. It must be a single text or number.")
    text = "" if value is None else json.dumps(value) if isinstance(value, bool) else value.strip()
    if not text and required:
        raise InputError(f"{where}: '{column}' is empty. Fill it in, or remove the row.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: '{column}' holds half of a \\u surrogate pair. Remove it.") from None
    return None if value is None else text
