"""`benchmark=corpus`: a folder of text files to model, as one task or as a task for each file."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from perdure.benchmarks.base import Benchmark
from perdure.benchmarks.public import local_copy
from perdure.data.reading.layout import text_files
from perdure.data.reading.passages import hold_out, read_text
from perdure.data.texts import TextRows
from perdure.system.errors import InputError, check_range
from perdure.tasks.kinds.plain_text import LanguageModelling
from perdure.tasks.task_data import TaskData

_WHOLE = "corpus"


@dataclass
class Corpus(Benchmark):
    """A training row is all the text between two held-out places, so that a window may start anywhere in it."""

    path: str | None = None
    per_file: bool = False
    held_out: int = 32
    passage_length: int = 400

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("benchmark.held_out", self.held_out, at_least=1)
        check_range("benchmark.passage_length", self.passage_length, at_least=16)

    def task_names(self, data_dir: Path | None) -> list[str]:
        return self.default_order(list(self._files(data_dir))) if self.per_file else [_WHOLE]

    def read(self, name: str, data_dir: Path | None) -> TaskData:
        files = self._files(data_dir)
        splits: dict[str, list[str]] = {"train": [], "validation": [], "test": []}
        for file in [files[name]] if self.per_file else files.values():
            for split, texts in hold_out(read_text(file), self.held_out, self.passage_length).items():
                splits[split] += texts
        if not (splits["validation"] and splits["test"]):
            raise InputError(
                f"'{name}' is too short to hold out passages of {self.passage_length} characters: a file needs ten "
                "times that. Use more text, or lower benchmark.passage_length."
            )
        train, validation, test = (TextRows.of({"text": texts}) for texts in splits.values())
        kind = LanguageModelling(random_windows=True)
        return TaskData(name, [], train, test, validation, kind, columns={"text": "text"})

    def unused_settings(self, used: Collection[str]) -> dict[str, str]:
        return super().unused_settings(used) | ({"data_dir": "the data is at benchmark.path"} if self.path else {})

    def _files(self, data_dir: Path | None) -> dict[str, Path]:
        if self.path is None and data_dir is None:
            raise InputError("benchmark=corpus needs benchmark.path, a folder of .txt files.")
        folder = Path(self.path) if self.path is not None else local_copy(data_dir or Path(), "corpora")
        if folder.is_file():
            return {folder.name.partition(".")[0]: folder}
        if not folder.is_dir() or not (files := text_files(folder)):
            raise InputError(f"benchmark.path={folder} must be a folder that holds .txt files.")
        return files
