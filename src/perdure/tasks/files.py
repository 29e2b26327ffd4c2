"""`benchmark=files`: a folder of tasks, each a folder of JSON Lines files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from perdure.errors import InputError, suggest
from perdure.tasks.benchmark import Benchmark, TaskData
from perdure.tasks.jsonl import Columns, read_table
from perdure.tasks.rows import TextRows

_LAYOUT = "<task>/train.jsonl and <task>/test.jsonl, gzipped or not"
_STEMS = {"train": ("train",), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}


@dataclass
class TaskFiles(Benchmark):
    path: str | None = None
    text_column: str = "text"
    pair_column: str = "text_pair"
    label_column: str = "label"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is None:
            raise InputError(f"benchmark=files needs benchmark.path=DIR, a folder that holds {_LAYOUT}.")
        if self.text_column == self.label_column:
            raise InputError("benchmark.text_column and benchmark.label_column name the same column.")
        self._folder = Path(self.path)

    def task_names(self, data_dir: Path | None) -> list[str]:
        return task_folders(self._folder)

    def read(self, name: str, data_dir: Path | None) -> TaskData:
        return read_task(self._folder / name, Columns(self.text_column, self.pair_column, self.label_column))


def task_folders(folder: Path) -> list[str]:
    """The names of the tasks in a folder, in natural order: task2 comes before task10."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. It should hold {_LAYOUT}.")
    names = [child.name for child in folder.iterdir() if child.is_dir() and not child.name.startswith((".", "__"))]
    if not names:
        raise InputError(f"{folder} holds no task folders. It should hold {_LAYOUT}.")
    return sorted(names, key=_natural)


def read_task(folder: Path, columns: Columns) -> TaskData:
    paths = {split: path for split in _STEMS if (path := _split_file(folder, split))}
    tables = {split: read_table(path, columns) for split, path in paths.items()}
    return labelled_texts(folder.name, tables, {split: str(path) for split, path in paths.items()})


def labelled_texts(name: str, tables: Mapping[str, Any], sources: Mapping[str, str]) -> TaskData:
    """A task from tables like those of `read_table`, by split. `sources` names each table in errors."""
    labels = sorted(tables["train"].unique("label"), key=_natural)
    if len(labels) < 2:
        raise InputError(f"{sources['train']} has only the label '{labels[0]}'. A task needs at least two.")
    paired = {split: table[0]["text_pair"] is not None for split, table in tables.items()}
    if len(set(paired.values())) > 1:
        raise InputError(f"Task '{name}' has pairs of texts in some of its files and single texts in others.")
    index = {label: position for position, label in enumerate(labels)}
    rows = {}
    for split, table in tables.items():
        found = table.data.column("label").to_pylist()
        for position, label in enumerate(found):
            if label not in index:
                raise InputError(
                    f"{sources[split]}, line {table[position]['line']}: the label '{label}' is in no training "
                    f"row of this task. {suggest(label, labels)}"
                )
        texts = table.select_columns(["text", "text_pair"] if paired[split] else ["text"])
        rows[split] = TextRows(torch.tensor([index[label] for label in found]), table=texts)
    return TaskData(name, labels, rows["train"], rows["test"], rows.get("validation"))


def _split_file(folder: Path, split: str) -> Path | None:
    names = {f"{stem}.jsonl{suffix}" for stem in _STEMS[split] for suffix in ("", ".gz")}
    found = sorted(path for path in folder.iterdir() if path.name.lower() in names)
    if len(found) > 1:
        raise InputError(f"{folder} has both {found[0].name} and {found[1].name}. Keep one of them.")
    if not found and split != "validation":
        raise InputError(f"{folder} has no {split}.jsonl or {split}.jsonl.gz. Every folder there is a task.")
    return found[0] if found else None


def _natural(name: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name
