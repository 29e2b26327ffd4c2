"""Running a causal model on the tokens of several rows laid end to end, so that it computes no padding.

All layers but attention treat tokens alike, and get one long row. Attention gathers each row's own tokens, so no
row sees another. Rows that begin with the same tokens, such as a system prompt, or a question before each of its
choices, can share them: those tokens have the same states in every such row.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PREFIX = "perdure_packed_"
_WRAPPED = ("sdpa", "eager")
_ROUNDING = 1e-4  # relative, in float32
# During a packed pass. transformers hands a model's extra arguments to its attention, but not to what makes the mask.
_longest_row: ContextVar[int | None] = ContextVar("longest_row", default=None)


@dataclass(frozen=True)
class Packing:
    #: [packed tokens]: where each comes from in the padded batch, flattened.
    sources: Tensor
    #: [rows, longest]: where each token of the padded batch is among the packed ones. 0 at padding.
    places: Tensor

    @classmethod
    def of(cls, tokens: Tensor, mask: Tensor, share_beginnings: bool) -> "Packing":
        """Of rows that are padded on the right. Without `share_beginnings`, they keep their order."""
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
        return cls(torch.tensor(sources, device=tokens.device), torch.from_numpy(places).to(tokens.device))

    def run(self, model: Any, tokens: Tensor) -> Tensor:
        """The model's logits."""
        earlier = _longest_row.set(tokens.shape[1])
        try:
            return model(**self.inputs(tokens), use_cache=False).logits
        finally:
            _longest_row.reset(earlier)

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


def use_packed_attention(model: Any) -> bool:
    """Let the model take a `Packing`. Without one, it computes as before. False if its attention is fixed."""
    from transformers import AttentionInterface, AttentionMaskInterface

    own = model.config._attn_implementation
    if own in _WRAPPED and model.is_backend_compatible():
        AttentionInterface.register(_PREFIX + own, partial(_attention, own))
        AttentionMaskInterface.register(_PREFIX + own, partial(_mask, AttentionMaskInterface()[own]))
        set_attention(model, own, _PREFIX + own)
    return str(model.config._attn_implementation).startswith(_PREFIX)


@contextmanager
def packed_attention(model: Any) -> Iterator[bool]:
    """`use_packed_attention`, for a while. Not for a pass that gradient checkpointing will repeat afterwards."""
    own = model.config._attn_implementation
    try:
        yield use_packed_attention(model)
    finally:
        set_attention(model, f"{_PREFIX}{own}", own)


@torch.no_grad()
def equals_padding(model: Any, tokens: Tensor, dtype: torch.dtype) -> bool:
    """Whether these rows come out packed as they do padded, with none of the others moved by a change in the first."""
    layout = Packing.of(tokens, torch.ones_like(tokens), share_beginnings=True)
    other_first_row = torch.cat([tokens[:1].flip(1), tokens[1:]])
    with torch.autocast(tokens.device.type, enabled=False), packed_attention(model) as replaced:
        if not replaced:
            return False
        padded = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
        try:
            packed, changed = (layout.run(model, rows)[0, layout.places].float() for rows in (tokens, other_first_row))
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError):
            return False
    # Less precision hides a small difference from the padded rows, but not that one row moves another.
    rounding = max(_ROUNDING, 8 * torch.finfo(dtype).eps)
    change = (packed - changed).abs()
    apart = change[1:].max() <= _ROUNDING * change[0].max()
    return bool(apart and (packed - padded).abs().max() <= rounding * padded.abs().max())


def set_attention(model: Any, old: str, new: str) -> None:
    """Not by `set_attn_implementation`, which takes a name with "sdpa" in it for that of its own function."""
    for module in model.modules():
        if getattr(getattr(module, "config", None), "_attn_implementation", None) == old:
            module.config._attn_implementation_internal = new


def _mask(wrapped: Callable[..., Tensor | None], **arguments: Any) -> Tensor | None:
    """A causal mask, with or without a sliding window, depends on positions alone. So the longest row's serves all."""
    if (longest := _longest_row.get()) is not None:
        arguments |= {"q_length": longest, "kv_length": longest, "attention_mask": None}
    return wrapped(**arguments)


def _attention(
    wrapped: str, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **more: Any
) -> tuple[Tensor, Tensor | None]:
    """From [1, heads, packed tokens, width] for `query`, `key` and `value` to [1, packed tokens, heads, width]."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    attend = (
        sdpa_attention_forward if wrapped == "sdpa" else sys.modules[type(module).__module__].eager_attention_forward
    )
    if (packing := more.pop("packing", None)) is None:
        return attend(module, query, key, value, attention_mask, **more)
    rows, longest = packing.places.shape
    query, key, value = (
        states[0]
        .transpose(0, 1)
        .index_select(0, packing.places.flatten())
        .unflatten(0, (rows, longest))
        .transpose(1, 2)
        for states in (query, key, value)
    )
    output, _ = attend(module, query, key, value, attention_mask, **more)
    return output.flatten(0, 1).index_select(0, packing.sources)[None], None
