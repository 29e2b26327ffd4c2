"""The rows of a run's replay buffer. A run holds all of its data, so the buffer needs only their numbers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perdure.distributed import ranks
from perdure.replay.buffer import Draw, RowSource
from perdure.replay.pooled_rows import row_classes, row_priorities
from perdure.system import heartbeat
from perdure.tasks.batches import StepPart
from perdure.tasks.pool import Pool
from perdure.training.run_context import RunContext


class PooledRows(RowSource):
    """The training rows of all tasks so far, numbered end to end."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._seed = context.seed  # of the priorities, which must outlast a new seed under `init_from`

    def set_stage(self) -> None:
        self._pool = Pool(self._context.stage.seen)
        self._first_row = self._pool.starts[self._context.task_index]  # of the task under way
        self._priorities = row_priorities(self._pool, self._seed)
        for cached in ("_classes", "_labels"):
            vars(self).pop(cached, None)

    @cached_property
    def _classes(self) -> np.ndarray:
        return row_classes(self._pool.views)

    @cached_property
    def _labels(self) -> np.ndarray:
        own = ((view.columns, view.task.splits["train"].targets) for view in self._pool.views)
        return torch.cat([targets if columns is None else columns[targets] for columns, targets in own]).numpy()

    def labels(self, rows: np.ndarray) -> np.ndarray:
        return self._labels[rows]

    def features(self, rows: np.ndarray) -> Tensor:
        scorer = self._context.scorer
        found = torch.zeros(len(rows), scorer.network.width, device=scorer.device)
        for own in scorer.batches(self._pool, rows)[ranks.rank() :: ranks.count()]:
            heartbeat.beat()
            with scorer.inference():
                features = self._context.features(self._pool.mixture(own))
            found[np.searchsorted(rows, own)] = features.float()
        return ranks.total_tensors({"features": found})["features"]

    def priorities(self, rows: np.ndarray) -> np.ndarray:
        return self._priorities[rows]

    def classes(self, rows: np.ndarray) -> np.ndarray:
        return self._classes[rows]

    def of_step(self, batch: object) -> np.ndarray:
        return self._first_row + self._context.step_rows(self._context.cursor.step)

    def of_task(self) -> Iterator[np.ndarray]:
        yield np.arange(self._first_row, len(self._pool))

    def batch(self, rows: np.ndarray) -> tuple[object, Sequence[int]]:
        context = self._context
        if prepared := context.prepared_draws.get(rows.tobytes()):
            return replace(prepared), rows.tolist()  # two draws of the same rows are still two batches
        return self._pool.mixture(rows, context.augmentation_draw(context.cursor.step)), rows.tolist()

    def batch_size(self, batch: object) -> int:
        return self._context.settings.batch_size

    def step_size(self, batch: object) -> int:
        return self._context.step_size

    def part(self, rows: np.ndarray, batch: Any) -> Draw:
        part = StepPart.of(self._pool, rows, batch.part, self._context.accumulate * ranks.count())
        return Draw(part.rows, part.weight)

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._seed = state_dict["seed"]
