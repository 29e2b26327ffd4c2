"""The turns of a conversation, from the spellings of OpenAI's `messages` and ShareGPT's `conversations`."""

from collections.abc import Mapping, Sequence
from typing import Any

from perdure.data.reading.columns import EmptyCell, cell_text
from perdure.errors import InputError

Turn = tuple[str, str]  # a role and its text

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    "observation": "tool",
}
_SYSTEM_ROLES = ("system", "developer")
# What a turn may hold beside its text, which would change what is trained.
_UNREAD = ("tool_calls", "function_call", "reasoning_content", "thinking")


def turns_of(given: Sequence[Any], where: str) -> list[Turn]:
    return [_turn(entry, f"{where}, turn {number}") for number, entry in enumerate(given, start=1)]


def check_order(turns: Sequence[Turn], where: str) -> None:
    """A system turn comes first, and then the user and the assistant in turn. Other roles are the template's affair."""
    before = None
    for number, (role, text) in enumerate(turns, start=1):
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


def _turn(entry: Any, where: str) -> Turn:
    fields = {key: value for key, value in entry.items() if value is not None} if isinstance(entry, Mapping) else {}
    role = fields.get("role", fields.get("from"))
    if not isinstance(role, str) or not entry.keys() & {"content", "value", *_UNREAD}:
        raise InputError(f"{where}: a turn must be an object with `role` and `content`, or `from` and `value`.")
    unread = [key for key in _UNREAD if fields.get(key)]
    if str(fields.get("weight", 1)) not in ("1", "1.0"):
        unread.append("weight")
    if unread:
        raise InputError(
            f"{where} has '{unread[0]}', but every assistant turn is trained on its text alone. "
            "Remove it, or write it into the text."
        )
    role = role.strip().casefold()
    return _ROLES.get(role, role), cell_text(_joined(fields.get("content", fields.get("value")), where), role, where)


def _joined(content: Any, where: str) -> Any:
    """A turn's content may be a list of parts."""
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise InputError(f"{where} holds something other than text, such as an image. Remove it.")
    return "".join(part["text"] for part in content)
