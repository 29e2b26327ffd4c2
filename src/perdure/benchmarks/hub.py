"""`benchmark=hub`: data sets on the Hugging Face hub, one to be divided or one for each task."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from perdure.benchmarks.assembly import assemble
from perdure.benchmarks.tabular import Tabular
from perdure.data.reading.columns import Columns
from perdure.data.reading.labels import reading_test_rows
from perdure.data.reading.tables import Table, from_dataset, quiet_datasets
from perdure.settings.rules import RULES_VERSION
from perdure.storage import hub_access
from perdure.system.errors import InputError, suggest
from perdure.tasks.task_data import TaskData

_OF_A_SOURCE = ("path", "config", "unlabelled")


@dataclass(frozen=True)
class HubSource:
    id: str
    config: str | None = None
    columns: Columns = Columns()  # noqa: RUF009 (it is frozen)
    train_split: str = "train"
    test_split: str = "test"
    validation_split: str | None = None
    label_names: Sequence[str] | None = None  # by class number, in place of the data set's own

    def read(self, name: str, rules_version: int = RULES_VERSION) -> TaskData:
        columns = replace(self.columns, rules_version=rules_version)
        splits = {"train": self.train_split, "validation": self.validation_split}
        tables = {split: self._table(expression, columns) for split, expression in splits.items() if expression}
        answers = {"label": columns.label, "response": columns.response}
        with reading_test_rows(f"{self.id} ({self.test_split})", answers, has_validation=True):
            tables["test"] = self._table(self.test_split, columns)
        return assemble(name, tables, columns)

    def _table(self, split: str, columns: Columns) -> Table:
        return from_dataset(load_split(self.id, self.config, split), columns, f"{self.id} ({split})", self.label_names)


def load_split(name: str, config: str | None, split: str) -> Any:
    import datasets

    try:
        with quiet_datasets(), hub_access.reading_data(name, config, split):
            return datasets.load_dataset(name, config, split=split)
    except Exception as error:  # the hub client's network errors share no base class
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{name} could not be loaded from the Hugging Face hub: {cause}\n"
            "Check its id, config and split, or work from local files, with data_dir or benchmark=files."
        ) from None


@dataclass
class Hub(Tabular):
    config: str | None = None
    train_split: str = "train"
    test_split: str = "test"
    validation_split: str | None = None
    #: By task name, the keys above that differ for it.
    sources: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.sources, dict | None):
            raise InputError("benchmark.sources must be like {reviews:{path:stanfordnlp/imdb},…}.")
        allowed = [f.name for f in fields(self) if f.name in _OF_A_SOURCE or f.name.endswith(("_split", "_column"))]
        for name, changes in (self.sources or {}).items():
            if unknown := set(changes if isinstance(changes, dict) else [str(changes)]) - set(allowed):
                key = min(unknown, key=str)
                raise InputError(f"benchmark.sources.{name} has no key '{key}'. {suggest(key, allowed)}")
        if self.path is None and not self.sources:
            raise InputError("benchmark=hub needs benchmark.path=ID, or benchmark.sources with one for each task.")
        splits = [self.train_split, self.test_split, self.validation_split]
        if len(set(splits)) < len(splits):
            raise InputError("The benchmark's train_split, test_split and validation_split must all differ.")

    def whole(self, data_dir: Path | None) -> TaskData:
        return self._source().read("all", self.rules_version)

    def task_names(self, data_dir: Path | None) -> list[str]:
        if not self.sources:
            return super().task_names(data_dir)
        self.refuse_builders()
        return list(self.sources)

    def read(self, name: str, data_dir: Path | None) -> TaskData:
        if not self.sources:
            return super().read(name, data_dir)
        return self.padded(replace(self, sources=None, **self.sources[name])._source().read(name, self.rules_version))

    def unused_settings(self, used: Collection[str]) -> dict[str, str]:
        everywhere = set.intersection(*map(set, self.sources.values())) if self.sources else set()
        return super().unused_settings(used) | dict.fromkeys(everywhere, "each of benchmark.sources has its own")

    def skips_empty_rows(self) -> bool:
        return True  # nobody can mend a data set on the hub

    def _source(self) -> HubSource:
        return HubSource(
            str(self.path), self.config, self.roles(), self.train_split, self.test_split, self.validation_split
        )
