"""Rows without answers, from Python or from a file, for a trained model to predict."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from perdure.data.images import ImageRows, Pictures
from perdure.data.reading import piped
from perdure.data.reading.columns import CONVERSATIONS, Columns, Header, cells, column_names
from perdure.data.reading.conversations.forms import Entry
from perdure.data.reading.decoding import decoded, lines, suffix
from perdure.data.reading.formats import pictures, records
from perdure.data.reading.formats.text_tables import without_fasttext_label
from perdure.data.rows import NumberRows, Rows, TensorRows
from perdure.data.table_rows import TableRows
from perdure.data.texts import TextRows
from perdure.models.network import DataShape
from perdure.settings.rules import RULES_VERSION
from perdure.system.errors import InputError
from perdure.tasks.sequence import Task


def read_new_rows(
    path: Path, task: Task, names: Sequence[str] | None = None, rules_version: int = RULES_VERSION
) -> Iterator[Any]:
    """A table with the task's input columns, a .txt file with a row on each line, an image, or a folder of images.

    `names` are the columns of a table that has no header.
    """
    kind = suffix(path)
    if isinstance(path, piped.PipedFile):
        yield from _piped_rows(path, task, names, rules_version)
    elif not path.exists():
        raise InputError(f"{path} does not exist.")
    elif "image" in task.columns and (path.is_dir() or kind in pictures.SUFFIXES):
        yield from pictures.image_files(path) if path.is_dir() else [path]
    elif kind == ".txt":
        yield from _filled_lines(decoded(path), path)
    elif kind in records.SUFFIXES:
        yield from _table_rows(path, kind, task, names, rules_version)
    else:
        raise InputError(
            f"{path} is not one of the kinds of file that can be read: {', '.join(records.SUFFIXES)}, .txt."
        )


def _piped_rows(path: Path, task: Task, names: Sequence[str] | None, rules_version: int) -> Iterator[Any]:
    """As `read_new_rows`, with the format found from the content. For images, a line is a file's path."""
    reads_images, kind = "image" in task.columns, piped.binary_format(path)
    if kind == ".png":
        if not reads_images:
            raise InputError(f"{path} holds an image, and task '{task.name}' does not read images.")
        yield pictures.open_image(path)
        return
    text = "" if kind else decoded(path)
    needs_columns = task.columns.keys() & {"features", "text_pair"}
    kind = kind or piped.text_format(text, path, _layouts(task), names, ".csv" if needs_columns else ".txt")
    if kind != ".txt":
        yield from _table_rows(path, kind, task, names, rules_version)
        return
    for line in piped.json_texts(text) or _filled_lines(text, path):
        yield Path(line.strip()) if reads_images else line


def _filled_lines(text: str, path: Path) -> Iterator[str]:
    return filter(str.strip, map(without_fasttext_label, lines(text, path)))


def _table_rows(path: Path, kind: str, task: Task, names: Sequence[str] | None, rules_version: int) -> Iterator[Any]:
    for place, record in records.records(path, _layouts(task), Columns(names=tuple(names) if names else None), kind):
        row = by_role(record, task, f"{path}, {records.unit_of(path)} {place}", rules_version)
        yield path.parent / row["image"] if "image" in row else Checked(row | _source(row, path))


def _source(row: Mapping[str, Any], path: Path) -> dict[str, str]:
    """A table's cells are made sense of later, by messages that must name the file."""
    return {"source": str(path)} if "features" in row else {}


class Checked(dict[str, Any]):
    """A row whose columns are already named by role."""


def new_rows(task: Task, rows: Sequence[Any], shape: DataShape, rules_version: int) -> Rows:
    targets = torch.zeros(len(rows), dtype=torch.long)
    if shape.tensors is not None and shape.inputs == "numbers":
        x = torch.stack([_tensor(row, shape.tensors, f"Row {number}") for number, row in enumerate(rows, start=1)])
        return TensorRows(targets, x)
    given = [by_role(row, task, f"Row {number}", rules_version) for number, row in enumerate(rows, start=1)]
    if shape.table is not None:
        names = [column["name"] for column in shape.table["columns"]]
        source = given[0].get("source", "What is to be predicted")
        return TableRows.of(targets, names, [row["features"] for row in given], source, lambda row: given[row]["where"])
    if shape.inputs == "text":
        return TextRows.of_records(given)
    if shape.inputs == "numbers":
        found: Rows = NumberRows(targets, torch.stack([row["x"] for row in given]))
    else:
        source = Pictures(
            lambda row: _image(given[row]["image"]),
            [b""] * len(rows),
            lambda row: f"Image {row + 1}",
            rules_version,
            task.transform.white,
        )
        found = ImageRows(targets, source, task.transform)
    if shape.features is not None and found.width() != shape.features:
        raise InputError(f"This model reads {shape.features} values a row, and these rows have {found.width()}.")
    if isinstance(found, NumberRows) and task.transform.order:
        found.x = found.x[:, task.transform.order]
    return found


def _tensor(row: Any, form: Mapping[str, Any], where: str) -> torch.Tensor:
    """A row for a user's own module: in the shape that it was trained on, or flat."""
    try:
        given = torch.as_tensor(row["x"] if isinstance(row, Mapping) else row).detach().cpu()
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise InputError(f"{where} must be an array of numbers, or a dict that has one as 'x'.") from None
    if list(given.shape) not in (form["shape"], [math.prod(form["shape"])]):
        raise InputError(f"{where} has the shape {list(given.shape)}, and this model reads {form['shape']}.")
    x = given.to(getattr(torch, form["dtype"]))
    if not (x.isfinite().all() if x.is_floating_point() else (x == given).all()):
        raise InputError(f"{where} must hold finite numbers that fit {form['dtype']}, as the training rows did.")
    return x.reshape(form["shape"])


def by_role(row: Any, task: Task, where: str, rules_version: int = RULES_VERSION) -> dict[str, Any]:
    if isinstance(row, Checked):
        return row
    layout = task.columns
    if layout.keys() & {"prompt", "instruction"}:
        return _question(row, task, where, rules_version)
    if "features" in layout:
        return _table_row(row, layout, where)
    if not isinstance(row, Mapping):
        if len(layout) > 1:
            raise InputError(f"{where}: task '{task.name}' needs the columns {', '.join(layout.values())}.")
        layout = {role: role for role in layout}
        row = dict.fromkeys(layout, row)
    header = Header(row)
    if "image" in layout:
        layout = next((one for one in (layout, *_layouts(task)) if not header.missing(one)), layout)
    keys = header.resolve(header.choose([layout], where), where)
    if "image" in layout:
        return {"image": row[keys[layout["image"]]]}
    if "x" not in layout:
        return cells(row, layout, keys, where)
    try:
        x = torch.from_numpy(np.asarray(row[keys["x"]], dtype=np.float32).flatten())
    except (TypeError, ValueError):
        x = torch.tensor(torch.nan)
    if not x.isfinite().all():
        raise InputError(f"{where}: 'x' must be a list of numbers.")
    return {"x": x}


def _table_row(row: Any, layout: dict[str, str], where: str) -> dict[str, str]:
    """From its cells by name, or in the order of the training columns."""
    if not isinstance(row, Mapping):
        names = column_names(layout)
        values = [] if isinstance(row, str) or not isinstance(row, Iterable) else list(row)
        if len(values) != len(names):
            raise InputError(f"{where} must have the columns {', '.join(names)}: by name, or as a list in that order.")
        row = dict(zip(names, row.tolist() if hasattr(row, "tolist") else values, strict=True))
    header = Header(row)
    return cells(row, layout, header.resolve(header.choose([layout], where), where), where) | {"where": where}


def _layouts(task: Task) -> list[dict[str, str]]:
    """In the order in which they are tried. A task with prompts also takes conversations."""
    if "image" in task.columns:
        usual = (layout["file"] for layout in Columns().layouts() if "file" in layout)
        return [{"image": name} for name in dict.fromkeys([task.columns["image"], *usual])]
    if "instruction" in task.columns:
        return [{"instruction": "instruction"}, *([{"input": "input"}] if _instruction_of(task) else [])]
    return [task.columns, *(CONVERSATIONS if task.columns.keys() == {"prompt"} else ())]


def _instruction_of(task: Task) -> str | None:
    return getattr(task.kind, "constants", {}).get("instruction")


def _question(row: Any, task: Task, where: str, rules_version: int) -> dict[str, Any]:
    """A text is the prompt, or the input if all of the task's rows had one instruction. A list is a conversation."""
    layouts, shared = _layouts(task), _instruction_of(task)
    if not isinstance(row, Mapping):
        if "choices" in task.columns:
            raise InputError(f"{where}: task '{task.name}' needs the columns {', '.join(task.columns.values())}.")
        role = "messages" if isinstance(row, list) else "input" if shared else next(iter(task.columns))
        row, layouts = {role: row}, layouts if "instruction" in task.columns else [{role: role}]
    if shared and not Header(row).find("instruction"):
        row = {"instruction": shared, **row}
    header = Header(row)
    layout = next((one for one in layouts if not header.missing(one)), None) or header.choose(layouts[:1], where)
    return Entry.of(row, layout, where, rules_version).question()


def _image(value: Any) -> Image.Image:
    if isinstance(value, str | os.PathLike):
        return pictures.open_image(Path(value))
    return value if isinstance(value, Image.Image) else Image.fromarray(np.asarray(value))
