"""Running a causal model on the tokens of several rows laid end to end, so that it computes no padding.

All layers but attention treat tokens alike, and get one long row. Attention gathers each row's own tokens, so no
row sees another. Rows that begin with the same tokens, such as a system prompt, or a question before each of its
choices, can share them: those tokens have the same states in every such row.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perdure.models.hf.attention import masks_for_rows_of

_ROUNDING = 1e-4  # relative, in float32


@dataclass(frozen=True)
class Packing:
    #: [packed tokens]: where each comes from in the padded batch, flattened.
    sources: Tensor
    #: [rows, longest]: where each token of the padded batch is among the packed ones. Any of them at padding.
    places: Tensor

    @classmethod
    def of(cls, tokens: Tensor, mask: Tensor, share_beginnings: bool) -> "Packing":
        """Lay out rows that are padded on the right. Without `share_beginnings`, they keep their order."""
        rows = [row[:length] for row, length in zip(tokens.tolist(), mask.sum(1).tolist(), strict=True)]
        # In sorted order, a row shares most with the one before it.
        order = sorted(range(len(rows)), key=rows.__getitem__) if share_beginnings else list(range(len(rows)))
        places, sources = np.zeros(tokens.shape, np.int64), list[int]()
        for before, row in zip([order[0], *order], order, strict=False):
            shared = _common_length(rows[before], rows[row]) if share_beginnings and sources else 0
            own = np.arange(shared, len(rows[row]))
            places[row, :shared] = places[before, :shared]
            places[row, own] = len(sources) + np.arange(len(own))
            sources += (row * tokens.shape[1] + own).tolist()
        # No real token attends to padding, so any token can stand there. Each stands equally often, because CUDA's
        # deterministic backward pass adds up the gradients of one index one after another.
        padding = mask.cpu().numpy() == 0
        places[padding] = np.arange(padding.sum()) % len(sources)
        return cls(torch.tensor(sources, device=tokens.device), torch.from_numpy(places).to(tokens.device))

    def run(self, model: Any, tokens: Tensor) -> Tensor:
        """The logits of a model that has perdure's attention function."""
        with masks_for_rows_of(tokens.shape[1]):
            return model(**self.inputs(tokens), use_cache=False).logits

    def as_rows(self, states: Tensor) -> Tensor:
        """From [1, heads, packed tokens, width] to [rows, heads, longest, width]."""
        gathered = states[0].transpose(0, 1).index_select(0, self.places.flatten())
        return gathered.unflatten(0, self.places.shape).transpose(1, 2)

    def inputs(self, tokens: Tensor) -> dict[str, Any]:
        """The arguments of the model. With a mask of ones, transformers does not look for rows in the positions."""
        packed = tokens.flatten()[self.sources][None]
        return {
            "input_ids": packed,
            "position_ids": (self.sources % tokens.shape[1])[None],
            "attention_mask": torch.ones_like(packed),
            "packing": self,
        }


def _common_length(one: list[int], other: list[int]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def equals_padding(model: Any, tokens: Tensor, rounding: float) -> bool:
    """Whether these rows come out packed as they do padded, with none of the others moved by a change in the first."""
    layout = Packing.of(tokens, torch.ones_like(tokens), share_beginnings=True)
    other_first_row = torch.cat([tokens[:1].flip(1), tokens[1:]])
    padded = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
    try:
        packed, changed = (layout.run(model, rows)[0, layout.places].float() for rows in (tokens, other_first_row))
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError):
        return False
    # Less precision hides a small difference from the padded rows, but not that one row moves another.
    change = (packed - changed).abs()
    apart = change[1:].max() <= _ROUNDING * change[0].max()
    return bool(apart and (packed - padded).abs().max() <= rounding * padded.abs().max())
