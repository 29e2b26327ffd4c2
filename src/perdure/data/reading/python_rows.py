"""One split that was given in Python, as columns: a table of texts, images and numbers, and stacked tensors."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from perdure.system.errors import InputError, one_line


@dataclass
class Split:
    table: Any  # a datasets.Dataset, which has no columns if all are tensors
    tensors: dict[str, Tensor] = field(default_factory=dict)  # each [rows, …]
    #: For each column of tensors that cannot be stacked, why not. That matters only if it is the input.
    uneven: dict[str, str] = field(default_factory=dict)
    #: Whether reading a row twice gave two different inputs.
    is_random: bool = False


def as_split(rows: Any, where: str) -> Split:
    """From a datasets.Dataset, a torch data set, a DataFrame, or a list of dicts or of (input, label) pairs."""
    import datasets
    import pandas

    if isinstance(rows, pandas.DataFrame):
        if not rows.columns.is_unique:
            raise InputError(f"{where} has two columns of one name. Rename one.")
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    if isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":
        return _from_dataset(rows, where)
    if isinstance(rows, torch.utils.data.DataLoader):
        raise InputError(f"{where} is a DataLoader, but a run makes its own batches. Give its .dataset.")
    is_indexed = hasattr(rows, "__getitem__") and hasattr(rows, "__len__")
    if isinstance(rows, str | bytes | Mapping | Tensor | np.ndarray | tuple) or not (
        is_indexed or isinstance(rows, Iterable)
    ):
        raise InputError(
            f"{where} is a {type(rows).__name__}. Give a datasets or torch data set, a DataFrame, or a list of dicts. "
            "For two arrays, that is list(zip(inputs, labels))."
        )
    is_indexed = is_indexed and not isinstance(rows, torch.utils.data.IterableDataset)
    given = (rows[index] for index in range(len(rows))) if is_indexed else rows
    records = [_record(row, f"{where}, row {number}") for number, row in enumerate(given, 1)]
    split = _from_records(records, where)
    if is_indexed:
        again = (_record(rows[index], where) for index in range(len(rows)))
        split.is_random = any(_differ(a, b) for a, b in islice(zip(records, again, strict=True), 8))
    return split


def _from_dataset(dataset: Any, where: str) -> Split:
    """Its table is taken as it is, with the names of its classes, and with images that stay encoded."""
    if not len(dataset):
        raise InputError(f"{where} has no rows.")
    shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
    plain = dataset.with_format(None).select_columns(shown or dataset.column_names)
    arrays = [name for name, cell in plain[0].items() if _is_array(cell)]
    split = Split(plain.remove_columns(arrays))
    for name in arrays:
        # Not in NumPy's format, in which datasets would turn bytes into 64-bit integers.
        dtype = _element_type(dataset.features[name])
        _add_tensors(split, name, [cell if cell is None else _array(cell, dtype) for cell in plain[name]], where)
    return split


def _array(cell: Any, dtype: str | None) -> Any:
    try:
        return np.asarray(cell, dtype)
    except (TypeError, ValueError):  # `_add_tensors` says what is wrong
        return cell


def _element_type(feature: Any) -> str | None:
    while hasattr(feature, "feature"):
        feature = feature.feature
    return getattr(feature, "dtype", None)


def _record(row: Any, where: str) -> dict[str, Any]:
    if isinstance(row, Mapping):
        return {str(name): _own(cell) for name, cell in row.items()}
    if not isinstance(row, tuple | list) or len(row) != 2:
        raise InputError(f"{where} is neither a dict nor an (input, label) pair.")
    name = "text" if isinstance(row[0], str) else "image" if isinstance(row[0], Image.Image) else "x"
    return {name: _own(row[0]), "label": _own(row[1])}


def _own(cell: Any) -> Any:
    """A copy of an array, as a data set may fill one buffer again for each row."""
    if isinstance(cell, Tensor):
        cell = cell.detach().cpu()
        cell = (cell.float() if cell.dtype == torch.bfloat16 else cell).numpy()
    if isinstance(cell, np.generic | np.ndarray) and not cell.ndim:
        return cell.item()
    # Of an image that is not a copy, datasets would store the file's path, or compress it as a JPEG again.
    return cell.copy() if isinstance(cell, np.ndarray | Image.Image) else cell


def _differ(record: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    inputs = (name for name, cell in record.items() if isinstance(cell, np.ndarray | Image.Image))
    return any(np.asarray(record[name]).tobytes() != np.asarray(other.get(name)).tobytes() for name in inputs)


def _is_array(cell: Any) -> bool:
    if isinstance(cell, list | tuple):
        return bool(cell) and (isinstance(cell[0], numbers.Real) or _is_array(cell[0]))
    return isinstance(cell, Tensor) or (isinstance(cell, np.ndarray) and cell.dtype.kind in "biuf")


def _from_records(records: list[dict[str, Any]], where: str) -> Split:
    import datasets

    if not any(records):
        raise InputError(f"{where} has no rows.")
    split, plain = Split(None), {}
    for name in dict.fromkeys(name for record in records for name in record):
        cells = [record.get(name) for record in records]
        if _is_array(next((cell for cell in cells if cell is not None), None)):
            _add_tensors(split, name, cells, where)
        else:
            plain[name] = cells
    try:
        split.table = datasets.Dataset.from_dict(plain)
    except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
        raise InputError(
            f"{where} cannot be made a table ({one_line(error)}). Give each column values of one kind."
        ) from None
    return split


def _add_tensors(split: Split, name: str, cells: list[Any], where: str) -> None:
    arrays: list[np.ndarray] = []
    for number, cell in enumerate(cells, 1):
        array = _array(cell, None)
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            split.uneven[name] = f"{where}, row {number}: '{name}' is not an array of numbers."
            return
        if arrays and array.shape != arrays[0].shape:
            split.uneven[name] = (
                f"{where}, row {number}: '{name}' has the shape {list(array.shape)}, and in row 1 "
                f"{list(arrays[0].shape)}. Give all rows one shape."
            )
            return
        arrays.append(array)
    stacked = np.stack(arrays, dtype=np.float32 if any(array.dtype.kind == "f" for array in arrays) else None)
    split.tensors[name] = torch.from_numpy(np.ascontiguousarray(stacked))
