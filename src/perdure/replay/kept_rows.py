"""The rows of a replay buffer that has no data set to look them up in, and so keeps the rows themselves."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from perdure.checkpointing.tensor_tree import ImmutableState
from perdure.replay.buffer import RowSource
from perdure.system.errors import InputError
from perdure.training.context import Context

if TYPE_CHECKING:
    from perdure.lightning.learner import Learner

_NUMBERS = 2**62


class KeptRows(RowSource, ABC):
    """A row's number and priority are a hash of its content, so one that comes again is not sampled again."""

    def __init__(self) -> None:
        self.kept: dict[int, ImmutableState] = {}

    @abstractmethod
    def split(self, batch: object) -> Iterator[tuple[Any, str]]:
        """Each row of a batch, as nested tensors and plain values, with the name of its class."""

    def add(self, number: int, row: Any, priority: float, class_name: str) -> None:
        self.kept.setdefault(number, ImmutableState(row=row, priority=priority, class_name=class_name))

    def of_step(self, batch: object) -> np.ndarray:
        numbers = []
        for row, class_name in self.split(batch):
            digest = hashlib.sha256()
            for leaf in tree_leaves(row):
                digest.update(
                    leaf.flatten().view(torch.uint8).numpy().data if isinstance(leaf, Tensor) else f"{leaf}".encode()
                )
            numbers.append(int.from_bytes(digest.digest()) % _NUMBERS)
            self.add(numbers[-1], row, numbers[-1] / _NUMBERS, class_name)
        return np.array(numbers)

    def priorities(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self.kept[row]["priority"] for row in rows.tolist()])

    def classes(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self.kept[row]["class_name"] for row in rows.tolist()])

    def retain(self, rows: np.ndarray) -> None:
        self.kept = {row: self.kept[row] for row in rows.tolist()}

    def state_dict(self) -> dict[str, Any]:
        return {"kept": dict(self.kept)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.kept = {number: ImmutableState(entry) for number, entry in state_dict["kept"].items()}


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


class LoaderRows(KeptRows):
    """From someone's own loader. They are kept as `training_step` gets them, after the hooks that transfer a batch."""

    def __init__(self, learner: "Learner") -> None:
        super().__init__()
        self._learner = learner

    def split(self, batch: object) -> Iterator[tuple[Any, str]]:
        batch = dict(batch) if isinstance(batch, Mapping) else batch
        for index in range(batch_size(batch)):
            row = tree_map(lambda tensor, at=index: tensor[at : at + 1].to("cpu", copy=True).contiguous(), batch)
            yield (self._learner.task_name, row), ""

    def batch_size(self, batch: object) -> int:
        return batch_size(batch)

    def of_task(self, context: Context) -> Iterator[np.ndarray]:
        return map(self.of_step, context.task_batches())

    def batch(self, rows: np.ndarray) -> tuple[object, Sequence[int]]:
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
