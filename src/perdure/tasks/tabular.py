"""What the benchmarks that read users' data share: column names, and building tasks from one data set."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from perdure.errors import InputError, check_choice, check_range
from perdure.tasks import builders
from perdure.tasks.benchmark import Benchmark
from perdure.tasks.data import TaskData
from perdure.tasks.images import Transform
from perdure.tasks.reading.columns import Columns


@dataclass
class Built(Benchmark, ABC):
    """A benchmark that may be one data set, which a builder then divides."""

    builder: str = "class"
    shuffle_classes: bool = False
    degrees: float | None = None
    pad: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("benchmark.builder", self.builder, ("class", "permute", "rotate"))
        check_range("benchmark.degrees", self.degrees, above=0)
        check_range("benchmark.pad", self.pad, at_least=0)
        self._built: dict[str, TaskData] = {}

    @abstractmethod
    def whole(self, data_dir: Path | None) -> TaskData:
        """The one data set."""

    def task_names(self, data_dir: Path | None) -> list[str]:
        self._built = {task.name: task for task in self.divide(self.padded(self.whole(data_dir)))}
        return list(self._built)

    def read(self, name: str, data_dir: Path | None) -> TaskData:
        return self._built[name]

    def padded(self, task: TaskData) -> TaskData:
        return builders.transformed(task, Transform(self.pad)) if self.pad else task

    def divide(self, whole: TaskData) -> list[TaskData]:
        count = self.n_tasks or 1
        if self.builder == "permute":
            return builders.permuted(whole, count, self.seed)
        if self.builder == "rotate":
            return builders.rotated(whole, count, self.degrees)
        if count == 1:
            return [whole]
        return builders.by_class(whole, count, self.scenario, self.seed if self.shuffle_classes else None)


@dataclass
class Tabular(Built, ABC):
    path: str | None = None
    text_column: str = "text"
    pair_column: str = "text_pair"
    label_column: str | None = "label"
    prompt_column: str = "prompt"
    response_column: str = "response"
    image_column: str = "image"
    task_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.text_column == self.label_column or self.prompt_column == self.response_column:
            raise InputError("The benchmark's input and its answer name the same column.")
        if self.task_column is not None and self.builder != "class":
            raise InputError(f"benchmark.task_column cannot be combined with benchmark.builder={self.builder}.")

    @property
    def columns(self) -> Columns:
        return Columns(
            *(self.text_column, self.pair_column, self.label_column, self.prompt_column, self.response_column),
            *(self.image_column, self.task_column),
        )

    def divide(self, whole: TaskData) -> list[TaskData]:
        return super().divide(whole) if self.task_column is None else builders.by_column(whole, self.scenario)

    def refuse_builders(self) -> None:
        if self.builder != "class" or self.task_column is not None or self.shuffle_classes:
            raise InputError("The benchmark's builder divides one data set, but it has been given several tasks.")
