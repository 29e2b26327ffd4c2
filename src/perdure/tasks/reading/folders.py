"""What a folder holds: the splits of one data set, or several tasks."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from perdure.errors import InputError
from perdure.tasks.data import TaskData
from perdure.tasks.reading import tables
from perdure.tasks.reading.assembly import assemble, labelled_pictures, natural
from perdure.tasks.reading.columns import Columns
from perdure.tasks.reading.decoding import suffix
from perdure.tasks.reading.passages import read_passages
from perdure.tasks.reading.pictures import read_idx, read_image_folder, visible

LAYOUT = "train.* and test.*, or a folder with those for each task, or a .txt file for each task"
_STEMS = {"train": ("train",), "validation": ("validation", "valid", "val", "dev"), "test": ("test", "t10k")}
_IDX = re.compile(r"(\w+)-images[-.]idx3-ubyte(\.gz)?")
_TEST_SHARE = 10  # every tenth passage of an unsplit text is for testing


def is_data_set(folder: Path) -> bool:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. It should hold {LAYOUT}.")
    return any(_split_of(child) for child in visible(folder))


def task_places(folder: Path) -> dict[str, Path]:
    """The folder or text file of each task, in natural order."""
    places = {child.name: child for child in visible(folder) if child.is_dir()} or text_files(folder)
    if not places:
        raise InputError(f"{folder} holds no tasks. It should hold {LAYOUT}.")
    return {name: places[name] for name in sorted(places, key=natural)}


def text_files(folder: Path) -> dict[str, Path]:
    """By name without the ending, in natural order."""
    texts = [child for child in visible(folder) if child.is_file() and suffix(child) == ".txt"]
    files = {re.sub(r"\.txt(\.gz)?$", "", text.name, flags=re.IGNORECASE): text for text in texts}
    if len(files) < len(texts):
        raise InputError(f"{folder} has the same text both gzipped and not. Keep one of them.")
    return {name: files[name] for name in sorted(files, key=natural)}


def read_place(name: str, place: Path, columns: Columns, passage_length: int) -> TaskData:
    if place.is_file():
        return _unsplit_text(name, place, columns, passage_length)
    found = {}
    for split in _STEMS:
        paths = [child for child in visible(place) if _split_of(child) == split]
        if len(paths) > 1:
            raise InputError(f"{place} has both {paths[0].name} and {paths[1].name}. Keep one of them.")
        if not paths and split != "validation":
            kinds = ", ".join([*tables.SUFFIXES, ".txt"])
            raise InputError(f"{place} has no {split}.* ({kinds}) and no {split}/ folder of images.")
        if paths:
            found[split] = paths[0]
    return assemble(name, {split: _read(path, columns, passage_length) for split, path in found.items()}, columns)


def _split_of(path: Path) -> str | None:
    name = path.name.lower()
    if path.is_dir():
        stem = name if any(child.is_dir() for child in visible(path)) else ""
    elif idx := _IDX.fullmatch(name):
        stem = idx[1]
    else:
        stem = name.removesuffix(".gz").removesuffix(suffix(path)) if suffix(path) in (*tables.SUFFIXES, ".txt") else ""
    return next((split for split, stems in _STEMS.items() if stem in stems), None)


def _read(path: Path, columns: Columns, passage_length: int) -> tables.Table:
    if path.is_dir():
        return labelled_pictures(str(path), *read_image_folder(path))
    if idx := _IDX.fullmatch(path.name.lower()):
        labels = [child for child in visible(path.parent) if child.name.lower().startswith(f"{idx[1]}-labels")]
        if not labels:
            raise InputError(f"{path} has no {idx[1]}-labels-idx1-ubyte beside it.")
        return labelled_pictures(str(path), *read_idx(path, labels[0]))
    return read_passages(path, passage_length) if suffix(path) == ".txt" else tables.read_table(path, columns)


def _unsplit_text(name: str, path: Path, columns: Columns, passage_length: int) -> TaskData:
    """Test passages are spread through the file, since its end may be an index or a licence."""
    table = read_passages(path, passage_length)
    whole = assemble(name, {"train": table, "test": table}, columns)
    if len(whole.train) < _TEST_SHARE:
        raise InputError(
            f"{path} makes only {len(whole.train)} passages, and needs {_TEST_SHARE} to be split. "
            "Use a longer text, or lower benchmark.passage_length."
        )
    held_out = np.arange(len(whole.train)) % _TEST_SHARE == _TEST_SHARE // 2
    return replace(
        whole, train=whole.train.select(np.flatnonzero(~held_out)), test=whole.test.select(np.flatnonzero(held_out))
    )
