"""`benchmark=linear_update`: regression onto a known linear map plus a known low-rank update."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from perdure.benchmarks.base import Benchmark
from perdure.data.rows import NumberRows, fingerprint
from perdure.system.seeding import numpy_stream
from perdure.tasks.kinds.base import Regression
from perdure.tasks.task_data import TaskData

_INPUTS, _OUTPUTS, _RANK = 4, 8, 2


@dataclass
class LinearUpdate(Benchmark):
    """The base is pretrained on y = W·x; each task then asks for y = (W + Δ)·x with its own Δ of rank 2."""

    reads_files = False
    scenario: str = "domain"

    def task_names(self, data_dir: Path | None) -> list[str]:
        return [f"update{number + 1}" for number in range(self.n_tasks or 1)]

    def read(self, name: str, data_dir: Path | None) -> TaskData:
        return self._task(name, self.base() + self.update(name))

    def pretraining(self) -> TaskData:
        return self.split(self._task("base", self.base()))

    def base(self) -> np.ndarray:
        return numpy_stream(self.seed, "base").normal(0, 0.5, (_OUTPUTS, _INPUTS))

    def update(self, name: str) -> np.ndarray:
        random = numpy_stream(self.seed, "update", name)
        return 0.5 * random.normal(size=(_OUTPUTS, _RANK)) @ random.normal(size=(_RANK, _INPUTS))

    def _task(self, name: str, weight: np.ndarray) -> TaskData:
        x = numpy_stream(self.seed, "inputs", name).normal(size=(400, _INPUTS))
        rows = NumberRows(torch.from_numpy(x @ weight.T).float(), x=torch.from_numpy(x).float())
        train, test = (rows.select(part) for part in np.split(np.arange(len(x)), [300]))
        labels = [f"y{i}" for i in range(_OUTPUTS)]
        # The source is the recipe, from which each seed draws: runs of different seeds are on the same data.
        return TaskData(name, labels, train, test, kind=Regression(), fingerprint=fingerprint([name, *labels]))
