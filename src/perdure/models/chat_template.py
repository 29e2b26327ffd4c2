"""The arguments of a model's chat template, and what a run must know of how that template begins an answer."""

import hashlib
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from perdure.errors import InputError
from perdure.models import special_tokens
from perdure.models.network import TextFormat
from perdure.warning_log import warn

# `apply_chat_template` has these itself, and perdure sets them.
_TAKEN = re.compile(
    r"messages|conversation|chat_template|add_generation_prompt|continue_final_message|tokenize|return_\w+"
)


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
    text.template_args = {"strftime_now": datetime.fromisoformat(date).strftime, **arguments}
    if text.tokenizer.chat_template:
        text.tokenizer_id = hashlib.sha256(repr([text.tokenizer_id, dict(arguments), date]).encode()).hexdigest()
        for name in (name for name in arguments if not mentions(text.tokenizer, name)):
            warn(f"model.template_args.{name} has no effect: the model's chat template never mentions it.")


def mentions(tokenizer: Any, name: str) -> bool:
    return bool(re.search(rf"\b{name}\b", str(getattr(tokenizer, "chat_template", ""))))


def note_thinking(text: TextFormat, source: str) -> None:
    """An answer is trained right after the template's own prompt, which for some models is where they think."""
    prompt, opening = special_tokens.around_an_answer(text.tokenizer, text.template_args)
    text.opens_thought = prompt.rstrip().endswith("<think>")
    if text.opens_thought or opening.strip():
        switchable = mentions(text.tokenizer, "enable_thinking") and "enable_thinking" not in text.template_args
        warn(
            f"The chat template of {source} leaves room to think before an answer. Answers are trained as they are, "
            "right after its prompt, and the untrained model's thinking is scored as its answer."
            + (" To turn thinking off, add +model.template_args.enable_thinking=false." if switchable else "")
        )


def with_defaults(template: Any, arguments: Mapping[str, Any]) -> Any:
    """The template with `arguments` as its defaults, so that an exported model is prompted as it was trained."""
    if isinstance(template, dict):
        return {name: with_defaults(one, arguments) for name, one in template.items()}
    settings = {name: value for name, value in arguments.items() if not callable(value)}
    lines = (f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}" for name, value in settings.items())
    return "".join([*lines, template]) if template else template
