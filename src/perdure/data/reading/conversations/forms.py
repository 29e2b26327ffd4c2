"""The rows for a language model, in the forms that are published, as cells by role.

    prompt                 the user's last turn
    instruction, input     in its place, for Alpaca and Super-NaturalInstructions
    response               the answer that is trained and scored
    accepted               further right answers, as a JSON list
    turns                  all turns before that answer, as JSON pairs of role and text, with null for the prompt's text
                           and a third item, false, for an answer that is not trained
    choices, choice        for multiple choice: a JSON list, and the position of the right one

`accepted` and `turns` are left out of a row that has no need of them.
"""

import json
import re
import unicodedata
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from perdure.data.reading.columns import (
    BESIDE_A_PROMPT,
    Columns,
    EmptyCell,
    JsonInteger,
    cell_text,
    cells,
    column_names,
    form_of,
)
from perdure.data.reading.conversations.conventions import is_thumbs_down, verdicts
from perdure.data.reading.conversations.lists import as_list
from perdure.data.reading.conversations.turns import Turn, check_order, turns_of
from perdure.data.reading.conversations.unread import refuse_unsupported
from perdure.data.reading.decoding import MAX_ROW_CHARACTERS, too_long
from perdure.settings.rules import RULES_VERSION
from perdure.system.errors import InputError

OPTIONAL_ROLES = ("accepted", "turns")
_BESIDES_BEFORE_RULES_3: dict[str | None, tuple[str, ...]] = {
    "messages": ("system",),
    "completion": ("system", "history"),
    "instruction": ("input", "system", "history"),
}


class NotToBeTrained(InputError):
    """A row's own marks leave it no answer to train or to score."""


def row_of(
    record: Mapping[str, Any],
    layout: Mapping[str, str],
    keys: Mapping[str, str],
    where: str,
    columns: Columns,
    unread_turn_keys: set[str],
) -> dict[str, str]:
    """The row of a record in any layout. A conversation ends with its last answer that is trained."""
    if not form_of(layout) and "response" not in layout:
        return cells(record, layout, keys, where)
    reader = _Record(record, layout, keys, where, columns.rules_version)
    row = reader.row(columns.verbatim, needs_answer=True, may_end_earlier=True)
    unread_turn_keys |= reader.unread_turn_keys
    return row


def keys_read(layout: Mapping[str, str], keys: Mapping[str, str], rules_version: int) -> dict[str, str]:
    """Those of `Header.resolve`'s keys that these rules read."""
    if rules_version < 3:
        besides = _BESIDES_BEFORE_RULES_3.get(form_of(layout), ())
    elif "choices" in layout:
        besides = ("context",)
    else:
        besides = ("system", "context") if "messages" in layout else BESIDE_A_PROMPT
    return {name: key for name, key in keys.items() if name in column_names(layout) or name in besides}


def question_of(
    record: Mapping[str, Any],
    layout: Mapping[str, str],
    keys: Mapping[str, str],
    where: str,
    rules_version: int = RULES_VERSION,
) -> dict[str, str]:
    """The row of a record that need not have an answer. A conversation's last answer is left out."""
    reader = _Record(record, layout, keys_read(layout, keys, rules_version), where, rules_version)
    row = reader.row(verbatim=False, needs_answer=False)
    return {role: text for role, text in row.items() if role != "response"}


def answer_of(record: Mapping[str, Any], layout: Mapping[str, str], keys: Mapping[str, str], where: str) -> str:
    """The label, the first response or the position of the right choice. `layout` may name that column alone."""
    if "label" in layout:
        return cells(record, layout, keys, where)["label"]
    reader = _Record(record, layout, keys, where, RULES_VERSION)
    row = reader.answers() if layout.keys() == {"response"} else reader.row(verbatim=False, needs_answer=True)
    if "choice" in row:
        return row["choice"]
    for key, verdict in verdicts(record, keys.values()).items():
        if is_thumbs_down(verdict, row["response"]):
            raise InputError(f"{where}: '{key}' marks the answer as bad, so there is nothing to train towards.")
    return row["response"]


class _Record:
    def __init__(
        self,
        record: Mapping[str, Any],
        layout: Mapping[str, str],
        keys: Mapping[str, str],
        where: str,
        rules_version: int,
    ):
        self._layout, self._keys, self._where, self._rules_version = layout, keys, where, rules_version
        self._record = record
        self._values = {name: record[key] for name, key in keys.items()}
        self.unread_turn_keys: set[str] = set()

    def row(self, verbatim: bool, needs_answer: bool, may_end_earlier: bool = False) -> dict[str, str]:
        layout = self._layout
        if self._rules_version >= 3 and "plain" not in layout:
            refuse_unsupported(self._record, self._keys.values(), "messages" in layout, self._where)
        if "choices" in layout:
            row = self._with_context(self._multiple_choice())
        elif "plain" in layout:
            row = self._cells(text=layout["plain"])
        elif (turns := self._given_turns()) is not None:
            row = self._with_context(self._conversation(turns, needs_answer, may_end_earlier))
        else:
            row = self._with_context(self._question(verbatim)) | self.answers()
        if sum(map(len, row.values())) > 2 * MAX_ROW_CHARACTERS:
            raise too_long(self._where)
        return row | self._cells(**{role: layout[role] for role in ("group", "split") if role in layout})

    def _cells(self, **layout: str) -> dict[str, str]:
        return cells(self._record, layout, self._keys, self._where)

    def _text(self, given: Any, column: str) -> str:
        return _composed(cell_text(given, column, self._where, keep_indent=self._rules_version >= 3))

    def _required(self, role: str, column: str) -> str:
        checked = self._cells(**{role: column})[role]
        return self._text(self._values[column], column) if column in self._values else checked

    def _optional(self, name: str) -> str:
        return self._text(self._values.get(name), name).rstrip()

    def _prompt(self, verbatim: bool) -> str:
        checked, given = self._required("prompt", self._layout["prompt"]), self._values.get(self._layout["prompt"])
        return given if verbatim and isinstance(given, str) else checked.rstrip()

    def _question(self, verbatim: bool) -> dict[str, str]:
        if "instruction" in self._layout:
            row = {name: self._optional(name) for name in ("instruction", "input")}
            if not any(row.values()):
                raise EmptyCell(f"{self._where}: 'instruction' is empty. Fill it in, or remove the row.", "prompt")
        else:
            row = {"prompt": self._prompt(verbatim)}
            row["prompt"] = _paragraphs(row["prompt"], self._addition("input", row))
        earlier = [*self._system(), *self._history()]
        return row | ({"turns": _turns_json([*earlier, Turn("user", "")], len(earlier))} if earlier else {})

    def _with_context(self, row: dict[str, str]) -> dict[str, str]:
        """A passage to answer from goes before a prompt, or after an instruction as its input."""
        role = "input" if "instruction" in row else "prompt"
        return row | {role: _paragraphs(self._addition("context", row), row[role])}

    def _addition(self, name: str, row: Mapping[str, str]) -> str:
        """The text of an optional column, unless the question holds it already. It may be a list of passages."""
        given = self._values.get(name)
        text = _paragraphs(*(self._text(one, name).rstrip() for one in (given if isinstance(given, list) else [given])))
        question = _paragraphs(*(row.get(role, "") for role in ("prompt", "instruction", "input")))
        is_there = name in column_names(self._layout) or (text in question and " " in text)
        return "" if is_there else text

    def answers(self) -> dict[str, str]:
        column = self._answer_column()
        if column is None:
            return {}
        if self._holds_turns(column):
            *_, last = self._turns(column)
            if not last.trained:
                raise self._nothing_to_train()
            return {"response": last.text}
        if not isinstance(given := self._values.get(column), list):
            return {"response": self._required("response", column)}
        answers = list(dict.fromkeys(filter(None, (self._text(one, column) for one in given))))
        if not answers:
            raise EmptyCell(f"{self._where}: '{column}' is empty. Fill it in, or remove the row.", "response")
        return {"response": answers[0]} | ({"accepted": _json(answers[1:])} if answers[1:] else {})

    def _answer_column(self) -> str | None:
        return self._layout.get("response", self._layout.get("completion"))

    def _system(self) -> list[Turn]:
        is_own_column = "system" not in column_names(self._layout)
        return [Turn("system", text)] if is_own_column and (text := self._optional("system")) else []

    def _history(self) -> list[Turn]:
        """LLaMA-Factory's earlier exchanges."""
        is_given = self._values.get("history") and "history" not in column_names(self._layout)
        pairs = self._list("history") if is_given else []
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise InputError(f"{self._where}: 'history' must be a list of [question, answer] pairs.")
        turns = [
            Turn(role, self._text(text, "history"))
            for pair in pairs
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        check_order(turns, self._where)
        return turns

    def _given_turns(self) -> list[Turn] | None:
        """The turns of a conversation, which TRL divides between a prompt and a completion. None for other rows."""
        if "messages" in self._layout:
            return self._turns(self._layout["messages"])
        prompt, answer = self._layout.get("prompt"), self._answer_column()
        if prompt is None or not self._holds_turns(prompt):
            return None
        if answer is None or self._holds_turns(answer):
            return [*self._turns(prompt), *(self._turns(answer) if answer else ())]
        return [*self._turns(prompt), Turn("assistant", self._required("response", answer))]

    def _holds_turns(self, column: str) -> bool:
        given = self._values.get(column)
        listed = as_list(given) if self._rules_version >= 3 or isinstance(given, list) else None
        first = listed[0] if listed and isinstance(listed[0], Mapping) else {}
        return bool(first.keys() & {"role", "from"} and first.keys() & {"content", "value", "tool_calls"})

    def _turns(self, column: str) -> list[Turn]:
        turns = turns_of(self._list(column), self._where, self._rules_version, self.unread_turn_keys)
        return [turn._replace(text=_composed(turn.text)) for turn in turns]

    def _conversation(self, turns: list[Turn], needs_answer: bool, may_end_earlier: bool) -> dict[str, str]:
        check_order(turns, self._where)
        turns = [turn for turn in turns if turn.text or turn.role != "system"]
        if not turns or turns[0].role != "system":
            turns = [*self._system(), *turns]
        if needs_answer and turns and not turns[-1].trained:
            trained = [at for at, turn in enumerate(turns) if turn.role == "assistant" and turn.trained]
            if not (trained and may_end_earlier):
                raise self._nothing_to_train()
            turns = turns[: trained[-1] + 1]
        row = {"response": turns.pop().text} if turns and turns[-1].role == "assistant" else {}
        asked = [position for position, turn in enumerate(turns) if turn.role == "user"]
        if not asked or (needs_answer and not row):
            raise EmptyCell(
                f"{self._where}: the conversation does not end with an answer by the assistant. "
                "Add one, or remove the row.",
                "response",
            )
        earlier = {"turns": _turns_json(turns, asked[-1])} if len(turns) > 1 else {}
        return {"prompt": turns[asked[-1]].text} | row | earlier

    def _nothing_to_train(self) -> InputError:
        return NotToBeTrained(f"{self._where}: the answer is marked as one that must not be trained.")

    def _multiple_choice(self) -> dict[str, str]:
        """The texts stay exactly as they are: a space changes a likelihood, and scores must equal other tools'."""
        choices, keyed = [], self._values["choices"]
        is_keyed = isinstance(keyed, Mapping) and all(isinstance(keyed.get(name), list) for name in ("text", "label"))
        for given in keyed["text"] if is_keyed else self._list("choices"):
            if not (text := cell_text(given, "choices", self._where)):
                raise EmptyCell(f"{self._where}: one of the choices is empty. Fill it in, or remove it.", "choices")
            choices.append(given if isinstance(given, str) else text)
        if len(choices) < 2:
            raise InputError(f"{self._where}: 'choices' must list at least two.")
        row = {"prompt": self._prompt(verbatim=True), "choices": _json(choices)}
        if "choice" in self._layout:
            label = self._cells(label=self._layout["choice"])["label"]
            own_keys = list(map(str, keyed["label"][: len(choices)])) if is_keyed else []  # as ARC has on the hub
            row["choice"] = str(own_keys.index(label) if label in own_keys else self._position(label, choices))
        return row

    def _position(self, label: str, choices: list[str]) -> int:
        """A number is a position. A text may be one too, or a letter, or the choice itself, and must be clear."""
        number = re.fullmatch(r"(-?[0-9]{1,9})(\.0*)?", label)
        meant = {int(number[1])} & set(range(len(choices))) if number else set()
        given = self._values.get(self._layout["choice"])
        if not (number and isinstance(given, int | float | JsonInteger)):
            meant |= {at for at, letter in enumerate(ascii_uppercase[: len(choices)]) if letter == label}
            meant |= {at for at, choice in enumerate(choices) if _composed(choice).split() == label.split()}
        if not meant and number and int(number[1]) == -1:
            raise EmptyCell(f"{self._where}: the label is -1, so the row has no answer.", "label")
        if len(meant) != 1:
            raise InputError(
                f"{self._where}: the label '{label}' names {'several' if meant else 'none'} of the {len(choices)} "
                "choices. Give the position of the right one, counted from 0, as a number in JSON or Parquet."
            )
        return meant.pop()

    def _list(self, column: str) -> list[Any]:
        """A CSV file or a sheet holds one as text: as JSON, or as pandas prints it."""
        value = self._values[column]
        if value is None or (isinstance(value, str) and not value.strip()):
            raise EmptyCell(f"{self._where}: '{column}' is empty. Fill it in, or remove the row.", "prompt")
        if (listed := as_list(value)) is None:
            raise InputError(f"{self._where}: '{column}' must be a list, written as JSON.")
        return listed


def _turns_json(turns: list[Turn], prompt: int) -> str:
    """`prompt` is the position of the turn whose text is the row's prompt."""
    pairs = [[turn.role, None if position == prompt else turn.text] for position, turn in enumerate(turns)]
    return _json([pair if turn.trained else [*pair, False] for pair, turn in zip(pairs, turns, strict=True)])


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
