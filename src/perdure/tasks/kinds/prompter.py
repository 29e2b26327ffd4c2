"""From a row to the prompt that the model gets: its turns, its chat template, and cutting it to fit."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import jinja2

from perdure.data.texts import ANSWER_ROLES
from perdure.models.hf.chat_template import OWN_PROMPT
from perdure.models.hf.special_tokens import is_marker
from perdure.models.network import Network
from perdure.system.errors import InputError
from perdure.tasks.kinds import prompts

_STAND_IN = "PerdureTurn"
_NOT_IN_A_PROMPT = (*ANSWER_ROLES, "turns", "choices")
_INSTRUCTION_WEIGHT = 3  # an instruction is cut only while it is this many times as long as its input

Turn = dict[str, str]  # with a role and its content


class BadRow(InputError):
    """One row cannot be given to the model. Whoever knows its file and line adds those."""

    row = 0  # its position among those that were given


@dataclass(frozen=True)
class _Row:
    texts: dict[str, str]  # for the template of the user's last turn
    turns: list[tuple[str, str | None, bool]]  # role, text (None stands for that turn), and whether it may be trained


@dataclass
class Prompt:
    text: str
    tokens: list[int]
    truncated: bool = False
    #: The positions in `tokens` of the assistant's earlier turns with their ends, and of the last turn's opening.
    trained: list[int] = field(default_factory=list)


@dataclass
class Prompter:
    network: Network
    template: str  # of a user's turn
    constants: Mapping[str, str]
    system_prompt: str | None
    chat: bool
    thinks: bool = False  # whether the response begins with a thought, for which the prompt must leave room
    _shown_roles: set[str] = field(default_factory=lambda: {"user", "assistant"})

    def prompts(self, records: Sequence[Mapping[str, str]], limit: float) -> list[Prompt]:
        """Of at most `limit` tokens. A conversation loses its oldest exchanges, then some of its last question."""
        rows, texts, found, number = list(map(self._row, records)), [], [], 0
        try:
            for number, row in enumerate(rows):  # noqa: B007
                texts.append(self._text(self._turns(row)))
                self._check_roles(row)
            for number, (row, text, tokens) in enumerate(zip(rows, texts, self._tokens(texts), strict=True)):  # noqa: B007
                prompt = Prompt(text, tokens)
                if len(tokens) > limit:
                    row, prompt = self._fitted(row, limit)
                answers = [at for at, (role, _, trained) in enumerate(row.turns) if role == "assistant" and trained]
                if answers and not self.network.text.encoder_decoder:
                    prompt.trained = self._earlier_answers(self._turns(row), answers, prompt.text)
                prompt.trained += range(len(prompt.tokens) - self._opening_length, len(prompt.tokens))
                found.append(prompt)
        except BadRow as error:
            error.row = number
            raise
        return found

    @cached_property
    def _opening_length(self) -> int:
        """How many of a prompt's last tokens are trained, so that the model can also open its turn by itself."""
        text = self.network.text
        if not (self.chat and text.opening) or self.thinks:
            return 0
        whole = self._text([{"role": "user", "content": _STAND_IN}])
        opened, own = self._tokens([whole, whole.removesuffix(text.opening)])
        return len(opened) - next((at for at, token in enumerate(own) if token != opened[at]), len(own))

    def _row(self, record: Mapping[str, str]) -> _Row:
        turns = [(role, text, all(flag)) for role, text, *flag in json.loads(record.get("turns", '[["user", null]]'))]
        if self.system_prompt and turns[0][0] == "user":
            turns.insert(0, ("system", self.system_prompt, False))
        return _Row({role: text for role, text in record.items() if role not in _NOT_IN_A_PROMPT}, turns)

    def _turns(self, row: _Row) -> list[Turn]:
        def asked(earlier: str | None) -> str:
            texts = row.texts if earlier is None else {"prompt": earlier, "instruction": earlier, "input": ""}
            return prompts.fill(self.template, {**self.constants, **texts})

        return [{"role": role, "content": asked(text) if role == "user" else text or ""} for role, text, _ in row.turns]

    def _text(self, turns: Sequence[Turn]) -> str:
        if not self.chat:
            return self._plain_text(turns)
        arguments = self.network.text.template_args | ({OWN_PROMPT: True} if self.thinks else {})
        try:
            return self.network.tokenizer.apply_chat_template(
                list(turns), tokenize=False, add_generation_prompt=True, **arguments
            )
        except (jinja2.TemplateError, TypeError) as error:
            roles = ", ".join(dict.fromkeys(turn["role"] for turn in turns))
            raise BadRow(
                f"the chat template of {self.network.source} rejects these turns, by {roles}: "
                f"{str(error).rstrip('.')}. Remove or rename the turn, or set model.chat_template=false."
            ) from None

    def _plain_text(self, turns: Sequence[Turn]) -> str:
        text, reads = "", self.network.text
        for turn in turns:
            if turn["role"] == "assistant":
                end = "" if reads.encoder_decoder else self.network.tokenizer.convert_ids_to_tokens(reads.end_id)
                text += f"{prompts.set_off(text, turn['content'])}{end}\n"
            elif turn["role"] in ("system", "developer", "user"):
                text += turn["content"] if turn["role"] == "user" else f"{turn['content']}\n\n"
            else:
                raise BadRow(
                    f"the role '{turn['role']}' needs a chat template. Use a model that has one, or remove it."
                )
        return text

    def _tokens(self, texts: list[str]) -> list[list[int]]:
        return prompts.plain_tokens(self.network, texts) if self.chat else prompts.opening_tokens(self.network, texts)

    def _prompt(self, row: _Row) -> Prompt:
        text = self._text(self._turns(row))
        return Prompt(text, self._tokens([text])[0], truncated=True)

    def _check_roles(self, row: _Row) -> None:
        """Some templates pass over a role that they do not know without a word."""
        for position, (role, _, _) in enumerate(row.turns):
            if role not in self._shown_roles:
                self._around(self._turns(row), position)
                self._shown_roles.add(role)

    def _around(self, turns: Sequence[Turn], position: int) -> tuple[str, str]:
        """The text before and after one turn's content."""
        marked = [turn | {"content": _STAND_IN} if at == position else turn for at, turn in enumerate(turns)]
        before, found, after = self._text(marked).partition(_STAND_IN)
        if not found:
            raise BadRow(
                f"the chat template of {self.network.source} leaves out the turn by '{turns[position]['role']}'. "
                "Remove or rename that turn."
            )
        return before, after

    def _fitted(self, row: _Row, limit: float) -> tuple[_Row, Prompt]:
        questions = [position for position, (role, _, _) in enumerate(row.turns) if role == "user"]
        shorter = [replace(row, turns=[*row.turns[: questions[0]], *row.turns[start:]]) for start in questions]
        row = shorter[bisect_left(shorter[:-1], True, key=lambda one: len(self._prompt(one).tokens) <= limit)]
        texts = dict(row.texts)
        while (excess := len((prompt := self._prompt(replace(row, texts=texts))).tokens) - limit) > 0:
            name = max(texts, key=lambda key: len(texts[key]) / (_INSTRUCTION_WEIGHT if key == "instruction" else 1))
            texts[name] = self._shortened(texts[name], int(excess), keep_end=name == "prompt", share=len(texts))
            if not texts[name]:
                raise BadRow(
                    f"a prompt may have {limit} tokens, which leaves no room for a row's text beside the template, "
                    "any system prompt and the response. Raise model.max_length, or shorten those."
                )
        return replace(row, texts=texts), prompt

    def _shortened(self, text: str, excess: int, keep_end: bool, share: int) -> str:
        """A prompt loses its start, as its question comes last. Of two texts, one loses at most half at a time."""
        spans, tokenizer = [(position, position + 1) for position in range(len(text))], self.network.tokenizer
        if tokenizer.is_fast:
            spans = tokenizer(text, add_special_tokens=False, verbose=False).encodings[0].offsets
        drop = min(excess, max(1, len(spans) // share))
        if drop >= len(spans):
            return ""
        return text[max(1, spans[drop][0]) :] if keep_end else text[: min(len(text) - 1, spans[-drop - 1][1])]

    def _earlier_answers(self, turns: Sequence[Turn], answers: list[int], text: str) -> list[int]:
        """Found in the tokens of the whole prompt, so that they are the tokens that the model meets in use."""
        tokenizer = self.network.tokenizer
        if not tokenizer.is_fast:
            raise BadRow("several turns need a tokenizer with a tokenizer.json, which says where each token stands.")
        encoding = tokenizer(text, add_special_tokens=not self.chat, verbose=False).encodings[0]
        trained: list[int] = []
        for start, stop in self._answer_spans(turns, answers, text):
            inside = [at for at, (first, last) in enumerate(encoding.offsets) if first < stop and last > start]
            trained += range(inside[0], self._end_of_turn(encoding.ids, inside[-1]) + 1) if inside else ()
        return trained

    def _answer_spans(self, turns: Sequence[Turn], answers: list[int], text: str) -> Iterator[tuple[int, int]]:
        """A template may rewrite an answer, as when it drops the thinking, so the answer itself is not looked for."""
        for position in answers:
            before, after = self._around(turns, position)
            if not (text.startswith(before) and text.endswith(after)):
                raise BadRow(
                    f"the chat template of {self.network.source} rearranges an earlier answer, so its tokens cannot be "
                    "found. Remove any markup from it, such as <think>."
                )
            yield len(before.removesuffix(self.network.text.opening)), len(text) - len(after)

    def _end_of_turn(self, tokens: list[int], last_of_answer: int) -> int:
        """The position of the marker that follows an answer, or of the answer's last token if there is none."""
        tokenizer = self.network.tokenizer
        following = (at for at in range(last_of_answer + 1, len(tokens)) if tokenizer.decode([tokens[at]]).strip())
        at = next(following, None)
        is_end = at is not None and self.network.text.marks_turns and is_marker(tokenizer, tokens[at])
        return at if at is not None and is_end else last_of_answer


def earlier_exchanges(record: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """For each earlier answer that is trained, the record of the conversation that ends with it."""
    turns = json.loads(record.get("turns", "[]"))
    for at, (role, answer, *trained) in enumerate(turns):
        if role == "assistant" and all(trained):
            asked = max(before for before in range(at) if turns[before][0] == "user")
            question, history = turns[asked][1], [*turns[:asked], ["user", None], *turns[asked + 1 : at]]
            texts = {} if question is None else {"prompt": question, "instruction": question, "input": ""}
            changed = texts | {"response": answer, "accepted": "[]", "turns": json.dumps(history)}
            yield {role: changed.get(role, text) for role, text in record.items()}
