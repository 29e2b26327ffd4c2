"""The turns of a conversation, from the spellings of OpenAI's `messages` and ShareGPT's `conversations`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from perdure.data.reading.columns import EmptyCell, cell_text, composed
from perdure.data.reading.conversations.unread import REASONING, has_content
from perdure.system.errors import InputError

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    "observation": "tool",
}
_SYSTEM_ROLES = ("system", "developer")
_CALLS_AND_THOUGHTS = ("function_call", "tool_call", "tool_calls", "function_calls", *REASONING)
# What a turn may hold beside its text, which would change what is trained.
_UNSUPPORTED = (*_CALLS_AND_THOUGHTS, "reasoning_details", "image", "images", "audio", "tools", "train_detail")
_TEXT_PARTS = ("text", "input_text", "output_text")
_OFF, _ON = ("false", "0", "0.0"), ("true", "1", "1.0")
# The keys by which trainers mark a turn, and the values that leave it untrained.
_UNTRAINED = {
    **dict.fromkeys(("weight", "train", "training", "trainable", "loss", "loss_mask", "label"), _OFF),
    "masked": _ON,
}


class Turn(NamedTuple):
    role: str
    text: str
    trained: bool = True  # for the assistant's turns, as no other is ever trained


def check_order(turns: Sequence[Turn], where: str) -> None:
    """A system turn comes first, and then the user and the assistant in turn. Other roles are the template's affair."""
    before = None
    for number, (role, text, _) in enumerate(turns, start=1):
        if problem := _out_of_order(role, before):
            raise EmptyCell(f"{where}, turn {number}: {problem}. Mend the order of the roles.", "order")
        if not text and role in ("user", "assistant"):
            is_answer = role == "assistant" and number == len(turns)
            raise EmptyCell(
                f"{where}, turn {number}: the {role}'s turn is empty. Fill it in, or remove the row.",
                "response" if is_answer else "prompt",
            )
        before = role


def _out_of_order(role: str, before: str | None) -> str | None:
    if role in _SYSTEM_ROLES:
        return None if before is None else f"the {role} turn must be the first"
    if before in (None, *_SYSTEM_ROLES):
        return None if role == "user" else f"the user must speak first, and here '{role}' does"
    return f"the {role} speaks twice in a row" if role == before and role in ("user", "assistant") else None


def read_turn(entry: Any, where: str, rules_version: int, unread: set[str]) -> Turn:
    """`unread` gains the keys that this turn has, and that mean nothing here."""
    fields = {key: value for key, value in entry.items() if value is not None} if isinstance(entry, Mapping) else {}
    role = fields.pop("role", fields.pop("from", None))
    if not isinstance(role, str) or not entry.keys() & {"content", "value", *_UNSUPPORTED}:
        raise InputError(f"{where}: a turn must be an object with `role` and `content`, or `from` and `value`.")
    role = _ROLES.get(role.strip().casefold(), role.strip().casefold())
    content, trained = fields.pop("content", fields.pop("value", None)), True
    if rules_version >= 3:
        _refuse_more_than_text(role, content, fields, where)
        trained = _is_trained(fields, role, where)
    unread.update(key for key, value in fields.items() if value != "" and value != [])
    text = composed(cell_text(_joined(content, where), role, where, keep_indent=rules_version >= 3))
    return Turn(role, text if role == "assistant" else text.rstrip(), trained)


def _refuse_more_than_text(role: str, content: Any, fields: Mapping[str, Any], where: str) -> None:
    found = [key for key in _UNSUPPORTED if has_content(fields.get(key))]
    found += [role] if role in _CALLS_AND_THOUGHTS else []
    found += [fields["channel"]] if fields.get("channel", "final") != "final" else []
    for part in content if isinstance(content, list) else ():
        if isinstance(part, Mapping) and part.get("text") and (part.get("type") or "text") not in _TEXT_PARTS:
            found.append(part["type"])
        if isinstance(part, Mapping):  # a part of a turn cannot be left untrained
            found += [key for key, marks in _UNTRAINED.items() if str(part.get(key)).casefold() in marks]
    if found:
        raise InputError(
            f"{where} has '{found[0]}', but an assistant's turn is trained on its text alone, and on all of it. "
            "Write it into the text, or remove it."
        )


def _is_trained(fields: dict[str, Any], role: str, where: str) -> bool:
    """The marks that are understood are taken out of `fields`."""
    trained = True
    for key in _UNTRAINED.keys() & fields.keys():
        mark = str(fields[key]).casefold()
        if mark not in (*_OFF, *_ON) and key != "label":
            raise InputError(f"{where} has '{key}' {mark:.40}, but a turn is trained fully or not at all. Give 0 or 1.")
        if mark in _UNTRAINED[key] or (mark in (*_OFF, *_ON) and (role == "assistant" or key == "weight")):
            trained &= mark not in _UNTRAINED[key]
            del fields[key]
    return trained or role != "assistant"


def _joined(content: Any, where: str) -> Any:
    """A turn's content may be a list of parts."""
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise InputError(f"{where} holds something other than text, such as an image. Remove it.")
    return "".join(part["text"] for part in content)
