"""Every window of a fixed length in some long texts, as rows to train on."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from perdure.data.rows import Batch, Encoded
from perdure.data.texts import Ragged
from perdure.system.errors import InputError


@dataclass
class Windows(Encoded):
    """No window crosses from one text into the next. An epoch is as many as would cover the texts once."""

    tokens: Ragged
    size: int
    firsts: np.ndarray  # [texts + 1]: the number of each text's first window

    @classmethod
    def over(cls, tokens: Ragged, size: int) -> "Windows":
        firsts = np.cumsum([0, *np.maximum(tokens.lengths() - size + 1, 0)])
        if not firsts[-1]:
            raise InputError(f"No stretch of the training text has {size} tokens. Use more text, or a shorter context.")
        return cls(torch.zeros(()).expand(int(firsts[-1])), tokens, size, firsts)

    def epoch_size(self) -> int:
        return min(len(self), len(self.tokens.flat) // self.size)

    def terms(self, indices: np.ndarray) -> int:
        return len(indices) * (self.size - 1)

    def inputs(self, indices: np.ndarray) -> dict[str, Tensor]:
        texts = np.searchsorted(self.firsts, indices, side="right") - 1
        starts = self.tokens.starts[texts] + indices - self.firsts[texts]
        ids = torch.from_numpy(self.tokens.flat[starts[:, None] + np.arange(self.size)]).long()
        real = torch.ones_like(ids)
        parts = ids[:, :1], real[:, :1], ids[:, 1:], real[:, 1:]
        return dict(zip(("input_ids", "attention_mask", "response_ids", "response_mask"), parts, strict=True))

    def batch(self, indices: np.ndarray) -> Batch:
        inputs = self.inputs(indices)
        return Batch(inputs, inputs["response_ids"], len(indices))
