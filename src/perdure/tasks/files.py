"""`benchmark=files`: a folder of tasks, or of one data set that is to be divided."""

from dataclasses import dataclass
from pathlib import Path

from perdure.errors import InputError, check_range
from perdure.tasks.data import TaskData
from perdure.tasks.reading import folders
from perdure.tasks.tabular import Tabular


@dataclass
class TaskFiles(Tabular):
    passage_length: int = 800

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is None:
            raise InputError(f"benchmark=files needs benchmark.path=DIR, a folder that holds {folders.LAYOUT}.")
        check_range("benchmark.passage_length", self.passage_length, at_least=16)
        self._folder = Path(self.path)
        self._places: dict[str, Path] = {}

    def whole(self, data_dir: Path | None) -> TaskData:
        # Not the folder's name, which may change between a run and its resumption.
        return folders.read_place("all", self._folder, self.columns, self.passage_length)

    def task_names(self, data_dir: Path | None) -> list[str]:
        if folders.is_data_set(self._folder):
            return super().task_names(data_dir)
        self.refuse_builders()
        self._places = folders.task_places(self._folder)
        return list(self._places)

    def read(self, name: str, data_dir: Path | None) -> TaskData:
        if name not in self._places:
            return super().read(name, data_dir)
        return self.padded(folders.read_place(name, self._places[name], self.columns, self.passage_length))
