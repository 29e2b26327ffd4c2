"""`benchmark=clinc`: the ten domains of CLINC150 (Larson et al. 2019), each a task of fifteen intents."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from perdure.benchmarks import builders
from perdure.benchmarks.base import Benchmark
from perdure.benchmarks.clinc_domains import DOMAINS
from perdure.benchmarks.folders import FileReader
from perdure.benchmarks.hub import HubSource
from perdure.benchmarks.public import local_copy
from perdure.data.reading.columns import Columns
from perdure.system.errors import InputError
from perdure.tasks.task_data import TaskData

_SOURCE = HubSource("clinc/clinc_oos", "plus", Columns(label="intent"), validation_split="validation")


@dataclass
class Clinc(Benchmark):
    is_public = True

    def task_names(self, data_dir: Path | None) -> list[str]:
        return list(DOMAINS)

    def read(self, name: str, data_dir: Path | None) -> TaskData:
        if data_dir is not None:
            return FileReader(Columns(rules_version=self.rules_version)).read(
                name, local_copy(data_dir, f"clinc150/{name}")
            )
        # The hub's copy has no domain column, and has out-of-scope queries too.
        intents = DOMAINS[name].split()
        if missing := set(intents) - set(self._hub.labels):
            raise InputError(f"{_SOURCE.id} has no intent '{min(missing)}'. Use local files, with data_dir.")
        return builders.of_classes(self._hub, name, np.flatnonzero(np.isin(self._hub.labels, intents)))

    @cached_property
    def _hub(self) -> TaskData:
        return _SOURCE.read("clinc", self.rules_version)
