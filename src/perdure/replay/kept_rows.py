"""A replay buffer that has no data set to look its rows up in, and so keeps the rows themselves."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from perdure.checkpointing.tensor_tree import ImmutableState
from perdure.replay.buffer import Rehearsal, Rehearser, ReplayBuffer

_NUMBERS = 2**62


class KeptRowsBuffer(ReplayBuffer, ABC):
    """A row's number and priority are a hash of its content, so one that comes again is not sampled again."""

    def __init__(self, rehearsal: Rehearsal, context: Rehearser) -> None:
        super().__init__(rehearsal, context)
        self.kept: dict[int, ImmutableState] = {}

    @abstractmethod
    def split(self, batch: object) -> Iterator[tuple[Any, str]]:
        """Each row of a batch, as nested tensors and plain values, with the name of its class."""

    def add(self, number: int, row: Any, priority: float, class_name: str) -> None:
        self.kept.setdefault(number, ImmutableState(row=row, priority=priority, class_name=class_name))

    def step_rows(self, batch: object) -> np.ndarray:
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

    def _priorities(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self.kept[row]["priority"] for row in rows.tolist()])

    def _classes(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self.kept[row]["class_name"] for row in rows.tolist()])

    def keep(self, rows: np.ndarray) -> None:
        super().keep(rows)
        self.kept = {row: self.kept[row] for row in rows.tolist()}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"kept": dict(self.kept)} if len(self) else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.kept = {number: ImmutableState(entry) for number, entry in state_dict.get("kept", {}).items()}
