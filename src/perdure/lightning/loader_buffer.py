"""A replay buffer whose rows come from someone's own loader."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from perdure.replay.buffer import Rehearsal, ReplaySettings
from perdure.replay.kept_rows import KeptRowsBuffer
from perdure.system.errors import InputError
from perdure.training.context import Context


class Pieces(list[tuple[str, object]]):
    """Batches that count as one, but whose rows differ in shape or in task. Each comes after its task's name."""


def batch_size(batch: object) -> int:
    """Of a batch from someone's own loader."""
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    if not all(isinstance(leaf, Tensor) and leaf.dim() and len(leaf) == len(leaves[0]) for leaf in leaves):
        raise InputError(
            "A replay buffer keeps single rows, so each batch must be a tuple, list or dict of tensors that "
            "have the examples as their first dimension."
        )
    return len(leaves[0])


class LoaderBuffer(KeptRowsBuffer):
    """Rows are kept as `training_step` gets them, after the hooks that transfer a batch."""

    _context: Context

    def __init__(self, learner: LightningModule, context: Context) -> None:
        super().__init__(Rehearsal(ReplaySettings()), context)
        self._learner = learner

    def split(self, batch: object) -> Iterator[tuple[Any, str]]:
        batch = dict(batch) if isinstance(batch, Mapping) else batch
        for index in range(batch_size(batch)):
            row = tree_map(lambda tensor, at=index: tensor[at : at + 1].to("cpu", copy=True).contiguous(), batch)
            yield (self._learner.task_name, row), ""

    def _batch_size(self, batch: object) -> int:
        return batch_size(batch)

    def _task_rows(self) -> Iterator[np.ndarray]:
        return map(self.step_rows, self._context.task_batches())

    def _ordered_batch(self, rows: np.ndarray) -> tuple[object, Sequence[int]]:
        alike: dict[tuple[str, str], list[int]] = {}
        for number in rows.tolist():
            task, row = self.kept[number]["row"]
            leaves, structure = tree_flatten(row)
            alike.setdefault((task, f"{structure}{[leaf.shape for leaf in leaves]}"), []).append(number)
        pieces = Pieces()
        for (task, _), numbers in alike.items():
            group = (self.kept[number]["row"][1] for number in numbers)
            pieces.append((task, tree_map(lambda *tensors: torch.cat(tensors), *group)))
        return pieces, [number for numbers in alike.values() for number in numbers]
