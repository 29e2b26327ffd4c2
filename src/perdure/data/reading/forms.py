"""The rows for a language model, in the forms that are published, as cells by role.

    prompt                 the user's last turn
    instruction, input     in its place, for Alpaca and Super-NaturalInstructions
    response               the answer that is trained and scored
    accepted               further right answers, as a JSON list
    turns                  all turns before that answer, as JSON pairs of role and text, with null for the prompt's text
    choices, choice        for multiple choice: a JSON list, and the position of the right one

`accepted` and `turns` are left out of a row that has no need of them.
"""

import ast
import json
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from perdure.data.reading.columns import EmptyCell, JsonInteger, cell_text, cells, form_of
from perdure.data.reading.conversations import Turn, check_order, turns_of
from perdure.data.reading.decoding import MAX_ROW_CHARACTERS, too_long
from perdure.errors import InputError

OPTIONAL_ROLES = ("accepted", "turns")
# A quoted text or the end of an object, and any white space between that and another.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?""")


def row_of(
    record: Mapping[str, Any], layout: Mapping[str, str], keys: Mapping[str, str], where: str, verbatim: bool = False
) -> dict[str, str]:
    """Of a record in any layout. With `verbatim`, a prompt keeps the white space round it."""
    if not form_of(layout) and "response" not in layout:
        return cells(record, layout, keys, where)
    return _Record(record, layout, keys, where).row(verbatim, needs_answer=True)


def question_of(
    record: Mapping[str, Any], layout: Mapping[str, str], keys: Mapping[str, str], where: str
) -> dict[str, str]:
    """Likewise, for a record that need not have an answer. A conversation's last answer is left out."""
    row = _Record(record, layout, keys, where).row(verbatim=False, needs_answer=False)
    return {role: text for role, text in row.items() if role != "response"}


def answer_of(record: Mapping[str, Any], layout: Mapping[str, str], keys: Mapping[str, str], where: str) -> str:
    """The label, the first response or the position of the right choice. `layout` may name that column alone."""
    row = (
        _Record(record, layout, keys, where).answers()
        if layout.keys() == {"response"}
        else row_of(record, layout, keys, where)
    )
    return next(row[role] for role in ("label", "response", "choice") if role in row)


class _Record:
    def __init__(self, record: Mapping[str, Any], layout: Mapping[str, str], keys: Mapping[str, str], where: str):
        self._layout, self._keys, self._where = layout, keys, where
        self._record, self._values = record, {name: record[key] for name, key in keys.items()}

    def row(self, verbatim: bool, needs_answer: bool) -> dict[str, str]:
        layout = self._layout
        if "choices" in layout:
            row = self._multiple_choice()
        elif "plain" in layout:
            row = self._cells(text=layout["plain"])
        elif "messages" in layout:
            row = self._conversation(self._turns(layout["messages"]), needs_answer)
        elif "completion" in layout and isinstance(self._values.get(layout["prompt"]), list):  # as TRL has them
            turns = [*self._turns(layout["prompt"]), *self._turns(layout["completion"])]
            row = self._conversation(turns, needs_answer)
        else:
            row = self._question(verbatim) | self.answers()
        if sum(map(len, row.values())) > 2 * MAX_ROW_CHARACTERS:
            raise too_long(self._where)
        return row | self._cells(**{role: layout[role] for role in ("group", "split") if role in layout})

    def _cells(self, **layout: str) -> dict[str, str]:
        return cells(self._record, layout, self._keys, self._where)

    def _optional(self, name: str) -> str:
        return _composed(cell_text(self._values.get(name), name, self._where))

    def _prompt(self, verbatim: bool) -> str:
        checked, given = self._cells(prompt=self._layout["prompt"]), self._values.get(self._layout["prompt"])
        return given if verbatim and isinstance(given, str) else checked["prompt"]

    def _question(self, verbatim: bool) -> dict[str, str]:
        if "instruction" in self._layout:
            row = {name: self._optional(name) for name in ("instruction", "input")}
            if not any(row.values()):
                raise EmptyCell(f"{self._where}: 'instruction' is empty. Fill it in, or remove the row.", "prompt")
        else:
            row = {"prompt": self._prompt(verbatim)}
        earlier = [*self._system(), *self._history()]
        return row | ({"turns": _json([*earlier, ("user", None)])} if earlier else {})

    def answers(self) -> dict[str, str]:
        column = self._layout.get("response", self._layout.get("completion"))
        if column is None:
            return {}
        if not isinstance(given := self._values.get(column), list):
            return self._cells(response=column)
        answers = list(dict.fromkeys(filter(None, (_composed(cell_text(one, column, self._where)) for one in given))))
        if not answers:
            raise EmptyCell(f"{self._where}: '{column}' is empty. Fill it in, or remove the row.", "response")
        return {"response": answers[0]} | ({"accepted": _json(answers[1:])} if answers[1:] else {})

    def _system(self) -> list[Turn]:
        return [("system", text)] if (text := self._optional("system")) else []

    def _history(self) -> list[Turn]:
        """LLaMA-Factory's earlier exchanges."""
        pairs = self._list("history") if self._values.get("history") else []
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise InputError(f"{self._where}: 'history' must be a list of [question, answer] pairs.")
        turns = [
            (role, _composed(cell_text(text, "history", self._where)))
            for pair in pairs
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        check_order(turns, self._where)
        return turns

    def _turns(self, column: str) -> list[Turn]:
        return [(role, _composed(text)) for role, text in turns_of(self._list(column), self._where)]

    def _conversation(self, turns: list[Turn], needs_answer: bool) -> dict[str, str]:
        check_order(turns, self._where)
        turns = [(role, text) for role, text in turns if text or role != "system"]
        if not turns or turns[0][0] != "system":
            turns = [*self._system(), *turns]
        row = {"response": turns.pop()[1]} if turns and turns[-1][0] == "assistant" else {}
        asked = [position for position, (role, _) in enumerate(turns) if role == "user"]
        if not asked or (needs_answer and not row):
            raise EmptyCell(
                f"{self._where}: the conversation does not end with an answer by the assistant. "
                "Add one, or remove the row.",
                "response",
            )
        others = [(role, None if position == asked[-1] else text) for position, (role, text) in enumerate(turns)]
        return {"prompt": turns[asked[-1]][1]} | row | ({"turns": _json(others)} if len(others) > 1 else {})

    def _multiple_choice(self) -> dict[str, str]:
        """The texts stay exactly as they are: a space changes a likelihood, and scores must equal other tools'."""
        choices = []
        for given in self._list("choices"):
            if not (text := cell_text(given, "choices", self._where)):
                raise EmptyCell(f"{self._where}: one of the choices is empty. Fill it in, or remove it.", "choices")
            choices.append(given if isinstance(given, str) else text)
        if len(choices) < 2:
            raise InputError(f"{self._where}: 'choices' must list at least two.")
        row = {"prompt": self._prompt(verbatim=True), "choices": _json(choices)}
        if "choice" in self._layout:
            row["choice"] = str(self._position(self._cells(label=self._layout["choice"])["label"], choices))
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
        for parse in (json.loads, _python_list):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(value.strip()) if isinstance(value, str) else value
        if not isinstance(value, list):
            raise InputError(f"{self._where}: '{column}' must be a list, written as JSON.")
        return value


def _python_list(text: str) -> Any:
    """NumPy prints an array without commas, and Python would read its texts as one."""
    return ast.literal_eval(_ITEM.sub(lambda item: f"{item[1]}," if item[2] else item[1], text))


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
