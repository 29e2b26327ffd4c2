"""The arguments of a model's chat template, and what a run must know of how that template begins an answer."""

import hashlib
import re
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import Any

from perdure.errors import InputError
from perdure.models import special_tokens
from perdure.models.network import TextFormat
from perdure.warning_log import warn

# `apply_chat_template` has these itself, and perdure sets them.
_TAKEN = re.compile(
    r"messages|conversation|chat_template|add_generation_prompt|continue_final_message|tokenize|return_\w+"
)
_CONTEXT = 48  # characters before an answer, which are more than can change its first token
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")


def check_settings(arguments: Any, date: str) -> None:
    for name in arguments or ():
        if not str(name).isidentifier() or _TAKEN.fullmatch(name):
            raise InputError(f"model.template_args.{name} is not an argument that a chat template can be given.")
    try:
        datetime.fromisoformat(date)
    except ValueError:
        raise InputError(f"model.template_date={date} is not valid: it must be a date such as 2024-07-26.") from None


def give_arguments(text: TextFormat, arguments: Mapping[str, Any], date: str) -> None:
    """A template that asks for today's date gets `date`, so that a run's prompts are the same on any day."""
    if not (own := text.tokenizer.chat_template):
        return
    fix = partial(_fixed, arguments=arguments, date=datetime.fromisoformat(date))
    text.chat_template = {name: fix(one) for name, one in own.items()} if isinstance(own, dict) else fix(own)
    used = fix(text.tokenizer.get_chat_template(tools=arguments.get("tools")))
    text.template_args = {"chat_template": used, **arguments}
    text.tokenizer_id = hashlib.sha256(repr([text.tokenizer_id, used]).encode()).hexdigest()
    for name in (name for name in arguments if not mentions(text.tokenizer, name)):
        warn(f"model.template_args.{name} has no effect: the model's chat template never mentions it.")
    if "strftime_now(" in used:
        warn("The chat template reads the clock in a way that model.template_date cannot fix, so prompts will vary.")


def _fixed(template: str, arguments: Mapping[str, Any], date: datetime) -> str:
    """With `arguments` as its defaults and `date` written in, as transformers lets no one hand it another clock."""
    defaults = (f"{{%- set {key} = {key} if {key} is defined else {value!r} %}}" for key, value in arguments.items())
    return "".join([*defaults, _CLOCK.sub(lambda call: repr(date.strftime(call[2])), template)])


def mentions(tokenizer: Any, name: str) -> bool:
    return bool(re.search(rf"\b{name}\b", str(getattr(tokenizer, "chat_template", ""))))


def note_start_of_answer(text: TextFormat, source: str | None, rules_version: int) -> None:
    """An answer is trained right after the template's own prompt, which for some models is where they think."""
    prompt, opening = special_tokens.around_an_answer(text.tokenizer, text.template_args)
    if rules_version > 1 and not text.encoder_decoder:
        text.before_answer = prompt[-_CONTEXT:], "" if opening.strip() else opening
    text.opens_thought = prompt.rstrip().endswith("<think>")
    if text.opens_thought or opening.strip():
        switchable = mentions(text.tokenizer, "enable_thinking") and "enable_thinking" not in text.template_args
        warn(
            f"The chat template of {source} leaves room to think before an answer. Answers are trained as they are, "
            "right after its prompt, and the untrained model's thinking is scored as its answer."
            + (" To turn thinking off, add +model.template_args.enable_thinking=false." if switchable else "")
        )
