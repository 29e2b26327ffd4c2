"""The folder that holds the tasks which were given in Python: for each split a Parquet file, and its tensors."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

from perdure.data.reading import layout
from perdure.data.reading.formats import records
from perdure.data.reading.python_rows import Split, as_split
from perdure.data.reading.tables import quiet_datasets
from perdure.storage.files import read_versioned, to_json
from perdure.system.errors import InputError
from perdure.system.seeding import borrowed_generators, reseed

_FORMAT = 1
_INDEX = "tasks.json"
_EXAMPLE = "tasks={'first': {'train': rows, 'test': rows}}"


def source_of(task: str, split: str) -> str:
    return f"tasks[{task!r}][{split!r}]"


def write(tasks: Mapping[str, Mapping[str, object]], folder: Path) -> str:
    """Returns a name that is equal only for the same rows, in the same tasks, in the same order."""
    if not isinstance(tasks, Mapping) or not tasks:
        raise InputError(f"tasks must map each task's name to its splits, as in {_EXAMPLE}.")
    with borrowed_generators(), quiet_datasets():
        entries = [_write_task(name, splits, folder, number) for number, (name, splits) in enumerate(tasks.items(), 1)]
    (folder / _INDEX).write_text(to_json({"format": _FORMAT, "tasks": entries}))
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return f"tasks-{digest.hexdigest()[:16]}"


def _write_task(name: str, splits: Mapping[str, object], folder: Path, number: int) -> dict[str, Any]:
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"A task's name must be a text, and tasks has {name!r}.")
    if not isinstance(splits, Mapping) or "train" not in (layout.split_named(str(key)) for key in splits):
        raise InputError(f"tasks[{name!r}] has no split 'train'. Give each task its splits, as in {_EXAMPLE}.")
    entry: dict[str, Any] = {"name": name, "splits": {}, "unread": []}
    for key, rows in splits.items():
        if (kind := layout.split_named(str(key))) is None:
            entry["unread"].append(str(key))
            continue
        if kind in entry["splits"]:
            raise InputError(f"tasks[{name!r}] has two splits that mean '{kind}'. Keep one of them.")
        reseed(0, "given rows", name, kind)  # so that a random transform gives the same rows for every seed
        split, stem = as_split(rows, source_of(name, kind)), f"{number}-{kind}"
        if split.table.column_names:
            split.table.to_parquet(folder / f"{stem}.parquet")
        safetensors.torch.save_file(split.tensors, folder / f"{stem}.safetensors")
        entry["splits"][kind] = {"uneven": split.uneven, "is_random": split.is_random}
    return entry


def index(folder: Path) -> dict[str, dict[str, Any]]:
    """By task, in their order: its "splits", and as "unread" the keys that name no split."""
    if not (folder / _INDEX).is_file():
        raise InputError(
            f"{folder} does not hold the tasks that perdure.run was given. If they have moved, say where with "
            "benchmark.path."
        )
    return {entry["name"]: entry for entry in read_versioned(folder / _INDEX, _FORMAT)["tasks"]}


def read(folder: Path, task: str) -> dict[str, Split]:
    import datasets

    entries, splits = index(folder), {}
    for split, notes in entries[task]["splits"].items():
        stem = folder / f"{list(entries).index(task) + 1}-{split}"
        path = stem.with_suffix(".parquet")
        table = records.parquet(path) if path.exists() else datasets.Dataset.from_dict({})
        try:
            splits[split] = Split(table, safetensors.torch.load_file(stem.with_suffix(".safetensors")), **notes)
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"{stem}.safetensors is missing or damaged ({error}). Put it back.") from None
    return splits
