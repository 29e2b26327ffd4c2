"""`benchmark=digits`: scikit-learn's 8×8 digits, with the pixels in another order for each task."""

import re
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch

from perdure.benchmarks.base import Benchmark
from perdure.data.images import Transform
from perdure.data.rows import NumberRows, fingerprint
from perdure.system.seeding import numpy_stream
from perdure.tasks.task_data import TaskData

_TRAINING_IMAGES = 1300


@dataclass
class PermutedDigits(Benchmark):
    reads_files = False
    scenario: str = "domain"

    def task_names(self, data_dir: Path | None) -> list[str]:
        listed = self.order if isinstance(self.order, list) else []
        ordered = [int(m[1]) for name in listed if (m := re.fullmatch(r"perm(\d{1,4})", name))]
        return [f"perm{number}" for number in range(1, max([self.n_tasks or 5, *ordered]) + 1)]

    def read(self, name: str, data_dir: Path | None) -> TaskData:
        plain = self._plain
        pixels = numpy_stream(self.seed, "permutation", name).permutation(64)
        assert isinstance(plain.train, NumberRows) and isinstance(plain.test, NumberRows)
        train, test = (replace(rows, x=rows.x[:, pixels]) for rows in (plain.train, plain.test))
        return replace(plain, name=name, train=train, test=test, transform=Transform(order=pixels.tolist()))

    def pretraining(self) -> TaskData:
        return self.split(self._plain)

    @cached_property
    def _plain(self) -> TaskData:
        images, digits = _images_and_digits()
        rows = NumberRows(torch.tensor(digits).long(), x=torch.from_numpy(images / 16).float())
        labels = [str(digit) for digit in range(10)]
        # The test images are the same for every seed, so tuning on some seeds never sees them.
        train, test = np.split(numpy_stream(0, "digits").permutation(len(rows)), [_TRAINING_IMAGES])
        # One stream for all tasks, or one task's validation images would be another's training images.
        parts = rows.select(train), NumberRows(rows.targets[test], rows.x[test])  # with no file, they count from 0
        return TaskData("plain", labels, *parts, fingerprint=fingerprint(labels, rows), stream="digits")


@cache
def _images_and_digits() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)
