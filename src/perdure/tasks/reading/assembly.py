"""From the tables of a data set's splits to a task."""

import logging
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from perdure.errors import InputError, suggest
from perdure.tasks.data import TaskData
from perdure.tasks.generative import Generation, LanguageModelling
from perdure.tasks.images import ImageRows, Pictures
from perdure.tasks.objectives import Classification, Objective
from perdure.tasks.reading.columns import Columns
from perdure.tasks.reading.pictures import from_column
from perdure.tasks.reading.tables import Table
from perdure.tasks.rows import Rows
from perdure.tasks.texts import TextRows

log = logging.getLogger(__name__)

_CONTENT = ("text", "text_pair", "prompt", "response")


def natural(name: str) -> tuple[list[Any], str]:
    """A sort key under which task2 comes before task10."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def labelled_pictures(source: str, pictures: Pictures, labels: list[str]) -> Table:
    import pyarrow

    return Table(source, "image", pyarrow.table({"label": labels, "place": np.arange(1, len(labels) + 1)}), pictures)


def assemble(name: str, tables: Mapping[str, Table], columns: Columns) -> TaskData:
    """`tables` has "train" and "test", and may have "validation"."""
    train = tables["train"]
    roles = train.arrow.column_names
    for table in tables.values():
        if table.arrow.column_names != roles:
            has, wanted = (", ".join(t.arrow.column_names[:-1]) for t in (table, train))
            raise InputError(f"{table.source} has {has}, but {train.source} has {wanted}. They must agree.")
    labels = _labels(train) if "label" in roles else []
    objective: Objective = Classification() if labels else Generation() if "prompt" in roles else LanguageModelling()
    rows = {split: _rows(table, labels) for split, table in tables.items()}
    groups = {split: np.array(t.arrow["group"].to_pylist(), object) for split, t in tables.items() if "group" in roles}
    inputs = ["image"] if train.images is not None else [role for role in roles if role in _CONTENT[:3]]
    return TaskData(
        name,
        labels,
        rows["train"],
        rows["test"],
        rows.get("validation"),
        objective,
        columns={role: getattr(columns, role) for role in inputs},
        groups=groups,
    )


def _labels(train: Table) -> list[str]:
    labels = sorted(train.arrow["label"].unique().to_pylist(), key=natural)
    if len(labels) < 2:
        raise InputError(f"{train.source} has only the label '{labels[0]}'. A task needs at least two.")
    spellings: dict[str, str] = {}
    for label in labels:
        plain = unicodedata.normalize("NFKC", label).casefold().replace("’", "'")
        first = spellings.setdefault(re.sub(r"\.0*$", "", plain), label)
        if first != label:
            log.warning("%s has the labels '%s' and '%s', which count as two classes.", train.source, first, label)
            break
    return labels


def _rows(table: Table, labels: list[str]) -> Rows:
    import pyarrow.compute

    arrow, everything = table.arrow, np.arange(len(table.arrow))
    targets = torch.zeros(len(arrow), dtype=torch.long)
    if labels:
        found = pyarrow.compute.index_in(arrow["label"], pyarrow.array(labels)).fill_null(-1).to_numpy()
        for row in np.flatnonzero(found < 0)[:1]:
            label = arrow["label"][int(row)].as_py()
            raise InputError(
                f"{table.where(int(row))}: the label '{label}' is in no training row of this task. "
                + suggest(label, labels[:2000])
            )
        targets = torch.from_numpy(found.astype(np.int64))
    if table.images is None:
        return TextRows(targets, arrow.select([role for role in arrow.column_names if role in _CONTENT]), everything)
    pictures = table.images if isinstance(table.images, Pictures) else from_column(table.images, table.source)
    return ImageRows(targets, pictures, everything)
