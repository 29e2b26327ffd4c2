"""Any tabular source as one cached, memory-mapped `datasets` table, with a column for each role."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perdure.errors import InputError
from perdure.tasks.reading import decoding
from perdure.tasks.reading.columns import Columns, Header, cells
from perdure.tasks.reading.delimited import delimited
from perdure.tasks.reading.json_records import Record, json_document, json_lines

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_CLASSES = 100_000
_ROLES = ("text", "text_pair", "label", "prompt", "response", "group")
# Part of the cache key. Raise it whenever the same bytes would be read as other rows.
_READER_VERSION = 1


@dataclass
class Table:
    source: str  # for errors
    unit: str  # what `place` counts: "line" or "row"
    arrow: Any  # a pyarrow.Table: the roles that the source has, and `place`
    images: Any = None  # for a source with an image column, that column as a datasets.Dataset

    def where(self, row: int) -> str:
        return f"{self.source}, {self.unit} {self.arrow['place'][row].as_py()}"


def read_table(path: Path, columns: Columns) -> Table:
    """Text formats are parsed here: the library's loaders turn "01" and "NA" into other things, and name no line."""
    kind = decoding.suffix(path)
    if kind == ".parquet":
        return from_dataset(_parquet(path), columns, str(path))
    layouts = [layout for layout in columns.layouts() if "image" not in layout]
    unit = unit_of(path)
    key = (decoding.digest(path), kind, columns)
    arrow = _cached(key, lambda: _task_rows(rows(records(path, layouts), layouts, columns, f"{path}, {unit}"), path))
    return Table(str(path), unit, arrow)


def unit_of(path: Path) -> str:
    return "row" if decoding.suffix(path) in (".json", ".parquet") else "line"


def records(path: Path, layouts: list[dict[str, str]]) -> Iterator[Record]:
    kind = decoding.suffix(path)
    if kind == ".parquet":
        return _dataset_records(_parquet(path), None)
    if kind in (".csv", ".tsv"):
        return delimited(path, layouts, lambda header, where: header.resolve(header.choose(layouts, where), where))
    return json_document(path) if kind == ".json" else json_lines(path)


def from_dataset(dataset: Any, columns: Columns, source: str, label_names: Sequence[str] | None = None) -> Table:
    """From a datasets.Dataset. Integer class labels become their names."""
    header = Header(dataset.column_names)
    layout = header.choose(columns.layouts(), source, columns.text_pair)
    keys = header.resolve(layout, source)
    images = dataset.select_columns(keys.pop(layout.pop("image"))) if "image" in layout else None
    needed = dataset.select_columns(sorted(set(keys.values())))
    named = {keys[layout["label"]]: label_names} if label_names else None

    def generate() -> Iterator[dict[str, Any]]:
        return _task_rows(rows(_dataset_records(needed, named), [layout], columns, f"{source}, row"), source)

    return Table(source, "row", _cached((dataset._fingerprint, columns, label_names), generate), images)


def rows(
    source: Iterable[Record], layouts: list[dict[str, str]], columns: Columns, where: str
) -> Iterator[dict[str, Any]]:
    """Each record's cells by role, with its `place`. The first record decides what the roles are."""
    names: Any = None
    first: dict[str, str] = {}
    for place, record in source:
        here = f"{where} {place}"
        if record.keys() != names:
            names, header = record.keys(), Header(record)
            required = [{role: name for role, name in first.items() if role != "text_pair"}] if first else layouts
            layout = header.choose(required, here, columns.text_pair)
            keys, first = header.resolve(layout, here), first or layout
            if layout != first:
                raise InputError(
                    f"{here}: some rows have '{columns.text_pair}' and some do not. Give it to all or none."
                )
        yield cells(record, first, keys, here) | {"place": place}


def _task_rows(source: Iterable[dict[str, Any]], name: object) -> Iterator[dict[str, Any]]:
    labels: set[str | None] = set()
    absent = dict.fromkeys(_ROLES)
    for row in source:
        labels.add(row.get("label"))
        if len(labels) > MAX_CLASSES:
            raise InputError(f"{name} has over {MAX_CLASSES:,} different labels. Is benchmark.label_column right?")
        yield absent | row
    if not labels:
        raise InputError(f"{name} has no rows.")


def _dataset_records(dataset: Any, names: Mapping[str, Sequence[str]] | None) -> Iterator[Record]:
    classes = {key: kind.names for key, kind in dataset.features.items() if hasattr(kind, "names")} | dict(names or {})
    place = 0
    for chunk in dataset.with_format("arrow").iter(2000):
        for place, record in enumerate(chunk.to_pylist(), start=place + 1):  # noqa: B020
            for key, known in classes.items():
                # The hub marks a hidden test label with -1, which must not index from the end.
                record[key] = known[record[key]] if record[key] is not None and record[key] >= 0 else None
            yield place, record


def _parquet(path: Path) -> Any:
    import datasets
    import pyarrow
    import pyarrow.parquet

    try:
        with decoding.open_bytes(path) as file:
            return datasets.Dataset(pyarrow.parquet.read_table(file), fingerprint=decoding.digest(path)[:32])
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _cached(key: tuple[Any, ...], generate: Callable[[], Iterator[dict[str, Any]]]) -> Any:
    """The library locks its cache, so jobs that start together read a file once."""
    import datasets

    features = {role: datasets.Value("string") for role in _ROLES} | {"place": datasets.Value("int64")}
    fingerprint = f"perdure-{hashlib.sha256(repr((_READER_VERSION, key)).encode()).hexdigest()[:32]}"
    try:
        with quiet_datasets():
            dataset = datasets.Dataset.from_generator(generate, datasets.Features(features), fingerprint=fingerprint)
    except datasets.exceptions.DatasetGenerationError as error:
        if isinstance(error.__cause__, InputError):
            raise error.__cause__ from None
        raise
    arrow = dataset.data.table
    return arrow.select([name for name in arrow.column_names if arrow[name].null_count == 0])


@contextmanager
def quiet_datasets() -> Iterator[None]:
    import datasets

    bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if bars:
            datasets.enable_progress_bars()
