"""The rows of one split of one task."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from perdure.errors import InputError
from perdure.models.network import Network

_CHUNK = 2000  # rows read from an Arrow table at a time


@dataclass
class Rows(ABC):
    """Rows as a benchmark provides them. `targets` holds indices into the task's labels, or numbers."""

    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    @abstractmethod
    def select(self, indices: np.ndarray) -> Self: ...

    @abstractmethod
    def content(self) -> Iterable[bytes]:
        """The inputs as bytes, for a fingerprint."""

    @abstractmethod
    def encode(self, network: Network) -> "Encoded":
        """The rows in the form that `network` reads."""


@dataclass
class Encoded(ABC):
    """Rows that are ready to be batched."""

    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    @abstractmethod
    def inputs(self, indices: np.ndarray) -> dict[str, Tensor]: ...

    def lengths(self) -> np.ndarray | None:
        """Tokens in each row, if rows differ in length."""
        return None

    def truncated_rows(self) -> int:
        return 0


@dataclass
class NumberRows(Rows, Encoded):
    x: Tensor  # [rows, features]

    def select(self, indices: np.ndarray) -> Self:
        return replace(self, targets=self.targets[indices], x=self.x[indices])

    def content(self) -> Iterable[bytes]:
        return [self.x.numpy().tobytes()]

    def encode(self, network: Network) -> Encoded:
        return self

    def inputs(self, indices: np.ndarray) -> dict[str, Tensor]:
        return {"x": self.x[indices]}


@dataclass
class TextRows(Rows):
    table: Any  # a datasets.Dataset with the column "text" and, for pairs, "text_pair"

    def select(self, indices: np.ndarray) -> Self:
        return replace(self, targets=self.targets[indices], table=self.table.select(indices, keep_in_memory=True))

    def texts(self) -> Iterable[tuple[str, ...]]:
        for chunk in self.table.iter(_CHUNK):
            yield from zip(*chunk.values(), strict=True)

    def content(self) -> Iterable[bytes]:
        return (json.dumps(chunk, sort_keys=True).encode() for chunk in self.table.iter(_CHUNK))

    def encode(self, network: Network) -> Encoded:
        tokenizer = network.tokenizer
        tokens: dict[str, list[np.ndarray]] = {}
        lengths: list[int] = []
        truncated = 0
        for chunk in self.table.iter(_CHUNK):
            output = tokenizer(
                chunk["text"],
                chunk.get("text_pair"),
                truncation=True,
                max_length=network.max_length,
                return_attention_mask=False,
            )
            lengths += map(len, output["input_ids"])
            truncated += sum(bool(encoding.overflowing) for encoding in output.encodings or ())
            for key, rows in output.items():
                tokens.setdefault(key, []).append(np.fromiter(chain.from_iterable(rows), np.int32))
        if 0 in lengths:
            raise InputError(f"The tokenizer finds no token in {self.table[lengths.index(0)]['text']!r}.")
        return TokenRows(
            self.targets,
            tokens={key: np.concatenate(parts) for key, parts in tokens.items()},
            starts=np.concatenate([[0], np.cumsum(lengths)]),
            pad_id=tokenizer.pad_token_id or 0,  # any id serves where a tokenizer has none: padding is masked
            truncated=truncated,
        )


@dataclass
class TokenRows(Encoded):
    tokens: dict[str, np.ndarray]  # input_ids and the like: all rows end to end, unpadded
    starts: np.ndarray  # [rows + 1]
    pad_id: int
    truncated: int

    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    def truncated_rows(self) -> int:
        return self.truncated

    def inputs(self, indices: np.ndarray) -> dict[str, Tensor]:
        """Padded on the right, to the longest of these rows."""
        starts, ends = self.starts[indices, None], self.starts[indices + 1, None]
        positions = starts + np.arange((ends - starts).max())
        mask = positions < ends
        arrays = {"attention_mask": mask}
        for key, flat in self.tokens.items():
            arrays[key] = np.where(mask, flat[positions * mask], self.pad_id if key == "input_ids" else 0)
        return {key: torch.from_numpy(array).long() for key, array in arrays.items()}


def fingerprint(labels: Iterable[str], *splits: Rows | None) -> str:
    """A hash of what the rows hold, however they were stored."""
    digest = hashlib.sha256(json.dumps(list(labels)).encode())
    for rows in splits:
        digest.update(b"split")
        if rows is not None:
            for part in chain([rows.targets.numpy().tobytes()], rows.content()):
                digest.update(part)
    return digest.hexdigest()[:16]
