"""A file or a folder whose rows are scored, and are no task's: for `perdure evaluate RUN FILE` and `gate.path`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perdure.benchmarks.assembly import assemble
from perdure.benchmarks.base import Benchmark
from perdure.benchmarks.files import TaskFiles
from perdure.benchmarks.folders import FileReader, Splits
from perdure.data.images import ImageRows
from perdure.data.reading.tables import Table
from perdure.data.rows import Rows
from perdure.data.texts import TextRows
from perdure.settings.schema import typed
from perdure.system.errors import InputError
from perdure.system.warning_log import warn
from perdure.tasks.task_data import TaskData

#: Those of a benchmark that say how a file is read.
READING_KEYS = re.compile(r"(?!task_)\w+_columns?|columns|unlabelled|skip_empty|passage_length")
_SHOWN = ("text", "text_pair", "prompt", "instruction", "input")


@dataclass
class LabelledFile:
    path: Path
    data: TaskData  # whose name is the path, and whose splits are all the same rows
    table: Table

    @property
    def rows(self) -> Rows:
        return self.data.test

    def place(self, row: int) -> str:
        """Such as "line 12"."""
        return self.table.where(row).removeprefix(f"{self.table.source}, ")

    def input(self, row: int) -> str:
        """A row's text, or its image's name. Empty for numbers."""
        if isinstance(self.rows, TextRows):
            record = self.rows.table.slice(row, 1).to_pylist()[0]
            return "\n".join(filter(None, map(record.get, _SHOWN)))
        return self.rows.pictures.name(row) if isinstance(self.rows, ImageRows) else ""


def read_labelled(path: Path, benchmark: Benchmark, changes: Mapping[str, Any] | None = None) -> LabelledFile:
    """With the column names that `benchmark` has, but for `changes` to its keys. Of several splits, the test rows.

    Unlike a task, it may have any labels and any number of rows.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    settings = {key: value for key, value in vars(benchmark).items() if READING_KEYS.fullmatch(key)}
    settings["rules_version"] = benchmark.rules_version
    files = typed("benchmark.", TaskFiles, settings | {"path": str(path), **(changes or {})})
    reader = _OneSplitReader(files.roles(), files.passage_length)
    data = reader.read(str(path), path, may_be_one_file=True)
    return LabelledFile(path, data, reader.tables[0])


@dataclass(frozen=True)
class _OneSplitReader(FileReader):
    tables: list[Table] = field(default_factory=list)  # gains the one that is read

    def from_splits(self, name: str, source: str, splits: Splits) -> TaskData:
        split = next(split for split in ("test", "validation", *splits) if split in splits)
        if len(splits) > 1:
            warn(f"{source} has {' and '.join(splits)} rows. Only the {split} rows are scored.")
        self.tables.append(table := splits[split]())
        return assemble(name, {"train": table, "test": table}, self.columns, to_train_on=False)
