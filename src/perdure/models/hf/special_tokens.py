"""The tokens with which a model itself begins and ends a response, found by asking it and its chat template."""

import re
from contextlib import suppress
from typing import Any

import jinja2
import torch

from perdure.models.network import TextFormat

QUESTION, ANSWER = "Hello", "PerdureAnswer"  # stand-ins, which are looked for in what a template writes
EXCHANGE = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]


def end_of_turn(text: TextFormat) -> int | None:
    """The token that the chat template writes after the assistant's words. None if it writes no marker there."""
    tokenizer, after = text.tokenizer, after_an_answer(text)
    ids = tokenizer(after.strip(), add_special_tokens=False)["input_ids"]
    first = next((i for i in ids if tokenizer.decode([i]).strip()), None)
    return first if first is not None and is_marker(tokenizer, first) else None


def after_an_answer(text: TextFormat) -> str:
    """What the template writes after the assistant's words. GLM's ends a turn only by beginning the next one."""
    after = render(text, EXCHANGE).partition(ANSWER)[2]
    if text.rules_version >= 3 and not after.strip() and writes_answers(text):
        return render(text, [*EXCHANGE, EXCHANGE[0]]).partition(ANSWER)[2]
    return after


def writes_answers(text: TextFormat) -> bool:
    """Whether the template renders an answer. One for prompts only rejects it, drops it or gives it to the user."""
    finished = render(text, EXCHANGE)
    as_users = render(text, [turn | {"role": "user"} for turn in EXCHANGE])
    return ANSWER in finished and finished != as_users


def render(text: TextFormat, turns: list[dict[str, str]], prompts: bool = False) -> str:
    """The turns in the chat template. Empty if it rejects them, as one may that wants a system turn."""
    try:
        return text.tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=prompts, **text.template_args
        )
    except jinja2.TemplateError:
        return ""


def is_marker(tokenizer: Any, token: int) -> bool:
    """Whether a token is a special marker. Plain words, such as "### End", could also stand within a response."""
    if token == tokenizer.unk_token_id and token != tokenizer.eos_token_id:
        return False
    return token in tokenizer.added_tokens_decoder or bool(re.fullmatch(r"\s*[<\[].+[>\]]", tokenizer.decode([token])))


def decoder_start(model: Any, end_id: int) -> int | None:
    """The token that an encoder-decoder puts before its labels. None if it does not say."""
    with suppress(AttributeError, ValueError):  # it has no such method, or its config lacks the token
        return int(model.prepare_decoder_input_ids_from_labels(torch.tensor([[end_id]], device="cpu"))[0, 0])
    stated = getattr(model.config, "decoder_start_token_id", None)
    return model.generation_config.decoder_start_token_id if stated is None else stated
