"""Giving a transformers encoder the prompts of `adapters.prompts`: as further tokens, or as keys and values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from perdure.models.hf.attention import kernel_of, sdpa, set_attention
from perdure.models.hf.network import recomputable_blocks
from perdure.system.errors import InputError

_ATTENTION = "perdure_prefixed"
# By layer. Not an argument of the model, as not every architecture hands extra arguments on to its attention.
_prefixes: ContextVar[Mapping[int, Tensor] | None] = ContextVar("prefixes", default=None)


def prepare(body: Any, layers: Sequence[int], source: str) -> None:
    """Raise InputError if `body` cannot take prompts. With `layers`, let its attention take prefixes."""
    from transformers import AttentionInterface, AttentionMaskInterface

    attention = [module for module in body.modules() if hasattr(module, "is_causal")]
    replaceable = len(attention) == body.config.num_hidden_layers and kernel_of(body.config) == "sdpa"
    fits = replaceable if layers else isinstance(getattr(body, "embeddings", None), nn.Module)
    if not fits or any(module.is_causal for module in attention):
        raise InputError(
            f"{source} cannot take these prompts. Choose an encoder like ViT, DINOv2, CLIP's image tower or BERT, "
            "or use adapter=lora."
        )
    if layers:
        for number, module in enumerate(attention):
            vars(module)["prefix_layer"] = number
        for block in recomputable_blocks(body):
            vars(block)["takes_prefixes"] = True
        AttentionInterface.register(_ATTENTION, _attention)
        AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
        set_attention(body, body.config._attn_implementation, _ATTENTION)


def features_of_tokens(
    body: Any, run: Callable[[Mapping[str, Tensor]], Any], inputs: Mapping[str, Tensor], tokens: Tensor
) -> Tensor:
    """The mean last state of `tokens`. They have no position, so it is the same to put them last as first."""
    if "attention_mask" in inputs:
        inputs = {**inputs, "attention_mask": F.pad(inputs["attention_mask"], (0, tokens.shape[1]), value=1)}
    with body.embeddings.register_forward_hook(lambda _, __, own: torch.cat([own, tokens.to(own.dtype)], dim=1)):
        return run(inputs).last_hidden_state[:, -tokens.shape[1] :].mean(1)


@contextmanager
def attending_to(prefixes: Mapping[int, Tensor]) -> Iterator[None]:
    token = _prefixes.set(prefixes)
    try:
        yield
    finally:
        _prefixes.reset(token)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **more: Any
) -> tuple[Tensor, Tensor | None]:
    """`key` and `value` are [examples, heads, tokens, width of a head]."""
    if (prefix := (_prefixes.get() or {}).get(module.prefix_layer)) is not None:
        keys, values = prefix.to(key.dtype).unflatten(-1, (key.shape[1], -1)).transpose(2, 3).unbind(1)
        key, value = torch.cat([keys, key], dim=2), torch.cat([values, value], dim=2)
        if attention_mask is not None:
            visible = attention_mask.dtype == torch.bool  # a mask of numbers is added, so there 0 is visible
            attention_mask = F.pad(attention_mask, (keys.shape[2], 0), value=visible)
    return sdpa(module, query, key, value, attention_mask, **more)
