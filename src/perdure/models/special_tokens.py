"""The tokens with which a model itself begins and ends a response, found by asking it and its chat template."""

import re
from contextlib import suppress
from typing import Any

import jinja2
import torch

_ANSWER = "PerdureAnswer"


def end_of_turn(tokenizer: Any) -> int | None:
    """The token that the chat template writes after the assistant's words. None if it writes no marker there."""
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _ANSWER}]
    try:
        _, answer, after = tokenizer.apply_chat_template(turns, tokenize=False).partition(_ANSWER)
    except jinja2.TemplateError:  # it takes prompts only
        return None
    ids = tokenizer(after.strip(), add_special_tokens=False)["input_ids"] if answer else []
    first = next((i for i in ids if tokenizer.decode([i]).strip()), None)
    if first is None or (first == tokenizer.unk_token_id and first != tokenizer.eos_token_id):
        return None
    # A marker is a token of its own. Plain words, such as "### End", could also stand within a response.
    is_marker = first in tokenizer.added_tokens_decoder or re.fullmatch(r"\s*[<\[].+[>\]]", tokenizer.decode([first]))
    return first if is_marker else None


def decoder_start(model: Any, end_id: int) -> int | None:
    """The token that an encoder-decoder puts before its labels. None if it does not say."""
    with suppress(AttributeError, ValueError):  # it has no such method, or its config lacks the token
        return int(model.prepare_decoder_input_ids_from_labels(torch.tensor([[end_id]], device="cpu"))[0, 0])
    stated = getattr(model.config, "decoder_start_token_id", None)
    return model.generation_config.decoder_start_token_id if stated is None else stated
