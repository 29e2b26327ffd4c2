"""Any tabular source as one cached, memory-mapped `datasets` table, with a column for each role."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perdure.data.reading import decoding, forms, records
from perdure.data.reading.columns import Columns, EmptyCell, Header, MissingColumn, form_of, same_label
from perdure.data.reading.grid import Layouts, Record
from perdure.errors import InputError
from perdure.warning_log import collected, warn

MAX_CLASSES = 100_000
_ROLES = (
    *("text", "text_pair", "label", "prompt", "instruction", "input", "choices", "choice", "response"),
    *(*forms.OPTIONAL_ROLES, "group", "split"),
)
# Part of the cache key. Raise it whenever the same bytes would be read as other rows.
_READER_VERSION = 3
_SOURCE = "\0"  # stands for the file's name in a cached warning, as another file may have the same content
_REASONS = {"label": "unlabelled", "response": "unlabelled", "order": "out_of_order"}  # by an `EmptyCell`'s role
# Columns that look as if they were part of the question, in a layout that does not read them.
_OF_OTHER_FORMS = ("system", "history", "input", "choices", "tools")
_SKIP_EMPTY = "benchmark.skip_empty=true leaves such rows out."
_NON_BREAKING = re.compile(r"[^ \xa0]+(\xa0[^ \xa0]+){2,}")  # a whole text without an ordinary space

Rows = Iterator[dict[str, Any]]
Notes = dict[str, Any]  # the fields of a `Table` that are known only once it has been read


class NoAnswers(InputError):
    """No row of a table has a label or a response."""


@dataclass
class Table:
    source: str  # for errors
    unit: str  # what `place` counts: "line" or "row"
    arrow: Any  # a pyarrow.Table: the roles that the source has, and `place`
    images: Any = None  # for a source with an image column, that column as a datasets.Dataset
    left_out: dict[str, int] = field(default_factory=dict)  # how many rows of the source are not used, by reason
    named_by_user: bool = False  # whether its columns have the names in `Columns.names`
    form: str | None = None  # one of `columns.FORMS`
    tensors: Any = None  # for a source whose inputs are tensors, those, stacked

    def where(self, row: int) -> str:
        return f"{self.source}, {self.unit} {self.arrow['place'][row].as_py()}"


def read_table(path: Path, columns: Columns, kind: str | None = None, part: str | None = None) -> Table:
    """`kind` and `part` are as for `records.records`."""
    kind = kind or decoding.suffix(path)
    if kind == ".parquet":
        return from_dataset(records.parquet(path), columns, str(path))
    layouts = columns.text_layouts()
    if not layouts:
        raise InputError(f"benchmark.image_column needs Parquet or the hub, and {path} cannot hold images.")
    source, unit = records.source_of(path, part), records.unit_of(path)

    def generate(notes: Notes) -> Rows:
        return _rows(records.records(path, layouts, columns, kind, part), layouts, columns, source, unit, notes)

    arrow, notes = _cached((decoding.digest(path), kind, part, columns), generate, str(path))
    return Table(source, unit, arrow, **notes)


def from_dataset(dataset: Any, columns: Columns, source: str, label_names: Sequence[str] | None = None) -> Table:
    """From a datasets.Dataset. Integer class labels become their names."""
    header = Header(dataset.column_names)
    layout = header.choose(columns.layouts(), source, columns.text_pair)
    keys = header.resolve(layout, source)
    images = dataset.select_columns(keys.pop(layout.pop("image"))) if "image" in layout else None
    _warn_of_unread_columns(dataset.column_names, layout, keys, source)
    needed = dataset.select_columns(sorted(set(keys.values())))
    named = {keys[layout["label"]]: label_names} if label_names else None

    def generate(notes: Notes) -> Rows:
        found = records.dataset_records(needed, named)
        if images is not None:
            found = _with_an_image(found, images, columns, source, notes)
        return _rows(found, [layout], columns, source, "row", notes)

    arrow, notes = _cached((dataset._fingerprint, columns, label_names), generate, source)
    if images is not None and notes["left_out"]:
        images = images.select(arrow["place"].to_numpy() - 1)
    return Table(source, "row", arrow, images, **notes)


def _with_an_image(
    found: Iterable[Record], images: Any, columns: Columns, source: str, notes: Notes
) -> Iterator[Record]:
    missing = (empty for chunk in images.with_format("arrow").iter(2000) for empty in chunk[0].is_null().to_pylist())
    for (place, record), empty in zip(found, missing, strict=True):
        if not empty:
            yield place, record
        elif columns.skip_empty:
            notes["left_out"]["empty"] += 1
        else:
            raise InputError(f"{source}, row {place}: '{columns.image}' is empty. {_SKIP_EMPTY}")


def _rows(found: Iterable[Record], layouts: Layouts, columns: Columns, source: str, unit: str, notes: Notes) -> Rows:
    """Each record's cells by role, with its `place`. `notes` is filled on the way."""
    left_out = notes["left_out"] = Counter[str]()
    labels: set[str | None] = set()
    refusal: InputError | None = None
    warned, seen = False, set[frozenset[str]]()
    for place, record, layout, keys in _with_layouts(found, layouts, columns, f"{source}, {unit}"):
        if "form" not in notes:
            notes |= {"form": form_of(layout), "named_by_user": tuple(record) == columns.names}
        if (names := frozenset(record)) not in seen:
            seen.add(names)
            _warn_of_unread_columns(record, layout, keys, source)
        if isinstance(record.get(keys.get(layout.get("label", ""), "")), records.NoClass):
            left_out["unlabelled"] += 1
            continue
        try:
            row = forms.row_of(record, layout, keys, f"{source}, {unit} {place}", columns.verbatim)
        except EmptyCell as error:
            no_answer = _REASONS.get(error.role) == "unlabelled"
            left_out[_REASONS.get(error.role, "empty")] += 1
            if not columns.skip_empty:
                refusal = refusal or InputError(f"{error} {_SKIP_EMPTY}")
                if labels or not no_answer:  # otherwise every answer may be hidden, which needs other advice
                    raise refusal from None
            continue
        if columns.unlabelled is not None and "label" in row and same_label(row["label"], columns.unlabelled):
            left_out["unlabelled"] += 1
            continue
        if refusal:
            raise refusal
        if not warned and any("\xa0" in text and _NON_BREAKING.fullmatch(text) for text in row.values()):
            warned = True
            warn(
                f"{source}, {unit} {place}: the words are joined by non-breaking spaces. Those are kept, and many "
                "tokenizers do not take them for spaces."
            )
        labels.add(row.get("label"))
        if len(labels) > MAX_CLASSES:
            raise InputError(f"{source} has over {MAX_CLASSES:,} different labels. Is benchmark.label_column right?")
        yield row | {"place": place}
    if not labels and left_out["unlabelled"]:
        raise NoAnswers(f"{source} has no row with an answer.") if refusal is None else NoAnswers(str(refusal))
    if not labels:
        raise InputError(f"{source} has no rows.")


def _warn_of_unread_columns(names: Iterable[str], layout: dict[str, str], keys: dict[str, str], source: str) -> None:
    unread = [key for name in _OF_OTHER_FORMS for key in Header(names).find(name) if key not in keys.values()]
    if unread and layout.keys() & {"prompt", "instruction", "messages"}:
        warn(f"{source} is read by its {' and '.join(keys.values())}, so the model never sees its '{unread[0]}'.")


def _with_layouts(
    found: Iterable[Record], layouts: Layouts, columns: Columns, where: str
) -> Iterator[tuple[int, dict[str, Any], dict[str, str], dict[str, str]]]:
    """Each record with the layout, and its own keys of the layout's columns. The first record decides the layout."""
    names: Any = None
    first: dict[str, str] = {}
    for place, record in found:
        if record.keys() != names:
            names, header, here = record.keys(), Header(record), f"{where} {place}"
            required = [{role: name for role, name in first.items() if role != "text_pair"}] if first else layouts
            try:
                layout = header.choose(required, here, columns.text_pair)
            except MissingColumn:
                if not (first and columns.skip_empty):
                    raise
                record, names = dict.fromkeys(header.missing(first)) | record, None  # no key is an empty cell
                header, layout = Header(record), first
            keys, first = header.resolve(layout, here), first or layout
            if layout != first:
                raise InputError(
                    f"{here}: some rows have '{columns.text_pair}' and some do not. Give it to all or none."
                )
        yield place, record, first, keys


def _cached(key: tuple[Any, ...], generate: Callable[[Notes], Rows], name: str) -> tuple[Any, Notes]:
    """The rows as a pyarrow.Table, and the notes on them. Warnings from reading them are given every time.

    The library locks its cache, so jobs that start together read a file once.
    """
    import datasets

    absent = dict.fromkeys(_ROLES)
    given: list[str] = []

    def rows_and_notes() -> Rows:
        notes: Notes = {}
        for row in generate(notes):
            yield absent | row
        notes["warnings"] = [message.replace(name, _SOURCE) for message in given]
        yield absent | {"text": json.dumps(notes), "place": 0}

    features = {role: datasets.Value("string") for role in _ROLES} | {"place": datasets.Value("int64")}
    fingerprint = f"perdure-{hashlib.sha256(repr((_READER_VERSION, key)).encode()).hexdigest()[:32]}"
    try:
        with quiet_datasets(), collected() as given:
            made = datasets.Dataset.from_generator(rows_and_notes, datasets.Features(features), fingerprint=fingerprint)
    except datasets.exceptions.DatasetGenerationError as error:
        if isinstance(error.__cause__, InputError):
            raise error.__cause__ from None
        raise
    stored = made.data.table
    arrow, notes = stored.slice(0, len(stored) - 1), json.loads(stored["text"][-1].as_py())
    for message in notes.pop("warnings"):
        if not given:
            warn(message.replace(_SOURCE, name))
    return arrow.select([role for role in arrow.column_names if arrow[role].null_count < len(arrow)]), notes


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
