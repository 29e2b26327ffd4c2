"""Kinds of task in which a language model generates a response or a label."""

import json
import math
from abc import ABC
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import ClassVar, Self

import numpy as np
from torch import Tensor

from perdure.data.array_cache import Arrays, cached
from perdure.data.rows import Encoded, Rows
from perdure.data.sequences import IGNORED, SequenceRows, TokenSequence
from perdure.data.texts import TextRows, records_of
from perdure.metrics.text import exact_match, rouge_l, text_metric
from perdure.models.hf.chat_template import END_THINK, THINK
from perdure.models.hf.language import LanguageNetwork
from perdure.models.network import Network
from perdure.system.errors import InputError
from perdure.system.warning_log import warn
from perdure.tasks.kinds import prompts
from perdure.tasks.kinds.base import Answer, CrossEntropy, Prediction, ScoredBatch, share_of_commonest
from perdure.tasks.kinds.prompter import BadRow, Prompt, Prompter, earlier_exchanges

_MEASURED_PROMPTS = 2000  # of each split, to choose a task's limit


@dataclass
class Prompted(CrossEntropy, ABC):
    """The model is given a prompt that is made from the row, and each row's answer has a score."""

    scored_by: str = "exact_match"
    template: str = "{prompt}"
    constants: dict[str, str] = field(default_factory=dict)  # for the template's {task} and {options}
    system_prompt: str | None = None
    max_length: int = field(default=0, kw_only=True)  # of a prompt in tokens; 0 for the network's own

    @property
    def metric(self) -> str:
        return self.scored_by

    def score(self, scored: ScoredBatch) -> tuple[Tensor | float, Tensor | int]:
        return sum(answer.score for answer in scored.answers), len(scored.answers)

    def uses_chat_template(self, network: Network) -> bool:
        return network.text.chat

    def prompt_limit(self, network: Network) -> int:
        return self.max_length or network.text.max_length

    def with_room_for_prompts(self, splits: Sequence[Rows], network: Network) -> Self:
        """With the `max_length` that these rows need, unless the user has set `model.max_length`.

        That is twice the length that 99% of the prompts stay within, rounded up to a multiple of 256. So ordinary
        rows stay whole, as do new ones like them, and a few huge rows are cut before they exhaust the memory.
        """
        text = network.text
        if text.longest_prompt <= text.max_length:
            return self
        lengths = [self._prompt_lengths(texts_of(rows).spread(_MEASURED_PROMPTS), network) for rows in splits]
        wanted = 256 * math.ceil(2 * np.percentile(np.concatenate(lengths), 99, method="lower") / 256)
        return replace(self, max_length=min(wanted, text.longest_prompt)) if wanted > text.max_length else self

    def _prompt_lengths(self, rows: TextRows, network: Network) -> np.ndarray:
        chat = self.uses_chat_template(network)

        def measure() -> Arrays:
            chunks = self.prompts(rows, network, math.inf, chat)
            return {"lengths": np.array([len(prompt.tokens) for chunk in chunks for _, _, prompt in chunk])}

        settings = json.dumps(["prompt lengths", asdict(self), network.text.tokenizer_id, chat]).encode()
        return cached(chain([settings], rows.content()), measure, rows.is_large())["lengths"]

    def prompts(
        self, rows: TextRows, network: Network, limit: float, chat: bool, thinks: bool = False
    ) -> Iterator[list[tuple[int, dict[str, str], Prompt]]]:
        """Each row's position, its texts and its prompt, a chunk at a time."""
        prompter, done = Prompter(network, self.template, self.constants, self.system_prompt, chat, thinks), 0
        for records in map(records_of, rows.chunks()):
            try:
                made = prompter.prompts(records, limit)
            except BadRow as error:
                raise InputError(f"{rows.where(done + error.row)}: {error}") from None
            yield list(zip(range(done, done + len(made)), records, made, strict=True))
            done += len(made)


@dataclass
class Generation(Prompted):
    """Prompt → response, scored on what greedy decoding writes. With `answers`, the response is a class's name."""

    name: ClassVar[str] = "generation"
    answers: list[str] = field(default_factory=list)
    max_new_tokens: int = 0  # 0 until it has been `sized`, unless the user has set it
    longer_response: int = 0  # the tokens of the longest response, if that is over `max_new_tokens`
    temperature: float = 0.0  # for `predict` alone
    thinks: bool = False  # whether responses bring a thought in <think>, which is trained and not scored

    @property
    def metric(self) -> str:
        return "accuracy" if self.answers else self.scored_by

    def sized(self, splits: Sequence[Rows], network: Network) -> "Generation":
        """With room to generate the task's longest response. No prompt then depends on its own response."""
        name, text, positions = self.constants["task"], network.text, network.text.positions
        settings = [asdict(self), text.tokenizer_id, text.chat, text.encoder_decoder, text.before_answer]
        key = chain([json.dumps([*settings, text.rules_version]).encode()], *(rows.content() for rows in splits))
        found = cached(key, lambda: self._survey(splits, network), splits[0].is_large())
        longest, unwritable, earlier_answers, thinks = found["found"].tolist()
        if thinks and text.around_thought is None and END_THINK in text.before_answer[0]:
            raise InputError(
                f"Task '{name}' has responses with a thought in {THINK}, and the chat template of {network.source} has "
                "thinking turned off. Turn it on with model.template_args, or remove the thoughts."
            )
        if unwritable and self.answers and text.rules_version >= 3:
            raise InputError(
                f"Task '{name}': the tokenizer of {network.source} cannot spell {unwritable} of the labels, such as "
                f"{self._unwritable(self.answers, network)[0]!r}, so the model could never write them. Rename them, "
                "or set model.head=linear."
            )
        if unwritable:
            warn(
                "Task '%s': this model's tokenizer cannot spell %d of the %s, so those can never score in full.",
                *(name, unwritable, "labels" if self.answers else "responses"),
            )
        if earlier_answers and text.encoder_decoder and text.rules_version < 3:
            warn(f"Task '{name}': an encoder-decoder trains only on the last answer of a conversation.")
        if positions is not None and longest >= positions:
            raise InputError(
                f"Task '{name}' has a response of {longest} tokens, and the model takes {positions} in all. "
                "Responses are never cut: shorten or remove that row."
            )
        if positions is not None and self.max_new_tokens >= positions:
            raise InputError(f"Task '{name}': evaluation.max_new_tokens must be under the model's {positions} tokens.")
        room = self.max_new_tokens or longest
        longer = longest if longest > room else 0
        return replace(self, max_new_tokens=room, longer_response=longer, thinks=self.thinks or bool(thinks))

    def _survey(self, splits: Sequence[Rows], network: Network) -> Arrays:
        def chunks() -> Iterator[list[dict[str, str]]]:
            if self.answers:
                return iter([records_of({"response": self.answers})])
            return (records_of(chunk) for rows in splits for chunk in texts_of(rows).chunks())

        longest, unwritable, earlier_answers = 0, 0, False
        may_think = network.text.chat and not network.text.encoder_decoder and network.text.rules_version >= 3
        thinks = may_think and any(END_THINK in row.get("response", "") for records in chunks() for row in records)
        kind = replace(self, thinks=thinks)
        for records in chunks():
            texts = [text for record in records for text in _accepted(record, network)]
            longest = max(longest, *map(len, kind._response_tokens(texts, network)))
            unwritable += len(kind._unwritable(texts, network))
            earlier_answers |= any('["assistant", ' in record.get("turns", "") for record in records)
        return {"found": np.array([longest, unwritable, earlier_answers, thinks])}

    def _unwritable(self, texts: list[str], network: Network) -> list[str]:
        """Those that the tokenizer does not give back as they were."""
        is_same = rouge_l if self.scored_by == "rouge_l" else exact_match
        tokens = [row[:-1] for row in self._response_tokens(texts, network)]
        written = network.tokenizer.batch_decode(tokens, skip_special_tokens=True)
        pairs = zip(self._scored_parts(written, network), self._scored_parts(texts, network), strict=True)
        return [text for spelled, text in pairs if is_same(spelled, text) < 1]

    def _response_tokens(self, texts: list[str], network: Network) -> list[list[int]]:
        """Each has its thought laid out as the model's chat template has it. Without one, the thought is empty."""
        if self.thinks and network.text.around_thought is not None:
            before, between = network.text.around_thought
            texts = [
                before + thought.strip().removeprefix(THINK).lstrip() + between + answer.lstrip("\n")
                for thought, _, answer in (text.rpartition(END_THINK) for text in texts)
            ]
        return prompts.response_tokens(network, texts, self.template)

    def _scored_parts(self, texts: list[str], network: Network) -> list[str]:
        """What follows each thought. Where decoding drops `</think>` as a special token, the thought counts too."""
        if not self.thinks:
            return texts
        if END_THINK in network.tokenizer.all_special_tokens:
            return [text.replace(THINK, "").replace(END_THINK, "").strip() for text in texts]
        return [text.rpartition(END_THINK)[2].strip() for text in texts]

    def encode(self, rows: Rows, network: Network) -> Encoded:
        texts = texts_of(rows)
        references = [self.answers[label] for label in texts.targets.tolist()] if self.answers else None
        encoded = SequenceRows.build(asdict(self), texts, network, self._sequences(texts, references, network))
        return replace(encoded, references=references)

    def encode_training(self, rows: Rows, network: Network) -> Encoded:
        """An encoder-decoder writes one answer at a time, so each earlier answer becomes a row of its own."""
        if network.text.encoder_decoder and network.text.rules_version >= 3:
            earlier = [one for record in texts_of(rows).records() for one in earlier_exchanges(record)]
            if earlier:
                self.encode(rows, network)  # so that a bad row is named by its file and line
                rows = TextRows.of_records([*texts_of(rows).records(), *earlier])
        return self.encode(rows, network)

    def _sequences(self, rows: TextRows, labels: list[str] | None, network: Network) -> Iterator[list[TokenSequence]]:
        limit = self.prompt_limit(network)
        if network.text.positions is not None and not network.text.encoder_decoder:
            limit = min(limit, network.text.positions - max(self.max_new_tokens, self.longer_response))
        thinks = self.thinks and network.text.around_thought is not None
        for chunk in self.prompts(rows, network, limit, network.text.chat, thinks):
            texts = [labels[row] if labels else _accepted(record, network)[0] for row, record, _ in chunk]
            yield [
                TokenSequence(row, prompt.tokens, response, prompt.trained, prompt.truncated)
                for (row, _, prompt), response in zip(chunk, self._response_tokens(texts, network), strict=True)
            ]

    def answer(self, scored: ScoredBatch) -> list[Answer]:
        rows, of_row, found = sequences_of(scored.rows), text_metric(self.scored_by).of_row, []
        written = as_language_network(scored.network).generate(scored.batch.inputs, self.max_new_tokens)
        for index, text in zip(scored.indices.tolist(), written, strict=True):
            record = {"response": rows.references[index]} if rows.references else rows.records[index]
            text, *accepted = self._scored_parts([text, *_accepted(record, scored.network)], scored.network)
            source = record.get("prompt") or record.get("input") or record.get("instruction", "")
            found.append(Answer(accepted[0], text, of_row(text, accepted, source)))
        return found

    def corpus_score(self) -> Callable[[Encoded, Sequence[Answer]], float] | None:
        if (of_corpus := text_metric(self.scored_by).of_corpus) is None:
            return None

        def score(rows: Encoded, answers: Sequence[Answer]) -> float:
            pairs = zip(answers, sequences_of(rows).records, strict=True)
            accepted = [[str(answer.target), *json.loads(record.get("accepted", "[]"))] for answer, record in pairs]
            return of_corpus([str(answer.prediction) for answer in answers], accepted)

        return score

    def predict(self, scored: ScoredBatch) -> list[Prediction]:
        written = as_language_network(scored.network).generate(
            scored.batch.inputs, self.max_new_tokens, self.temperature
        )
        return [{"prediction": text} for text in written]

    def chance_score(self, splits: Sequence[Encoded]) -> float | None:
        if self.metric not in ("accuracy", "exact_match"):
            return None
        answers = (rows.references or [row["response"] for row in rows.records] for rows in map(sequences_of, splits))
        return share_of_commonest(chain.from_iterable(answers))


@dataclass
class ResponseLoss(Generation):
    """`benchmark.metric=loss`: trained as `Generation` is, and scored by the mean loss of a trained token, in nats."""

    name: ClassVar[str] = "response_loss"
    higher_is_better: ClassVar[bool] = False

    @property
    def metric(self) -> str:
        return "loss"

    def score(self, scored: ScoredBatch) -> tuple[Tensor | float, Tensor | int]:
        return self.summed_loss(scored)

    def answer(self, scored: ScoredBatch) -> list[Answer]:
        return likeliest_tokens(self, scored)

    def writing(self) -> Generation:
        """What new rows are given to: they have no response to score, and the model writes one."""
        return Generation(**vars(self))


def likeliest_tokens(kind: CrossEntropy, scored: ScoredBatch) -> list[Answer]:
    """Each prediction is the likeliest token at each position, given the true ones before it. Its score is its loss."""
    outputs, targets, decode = scored.outputs, scored.batch.targets, scored.network.tokenizer.decode
    rows = zip(targets, outputs.argmax(-1), targets != IGNORED, kind.losses(outputs, targets).tolist(), strict=True)
    return [Answer(decode(true[real]), decode(best[real]), loss / int(real.sum())) for true, best, real, loss in rows]


def _accepted(record: Mapping[str, str], network: Network) -> list[str]:
    """A row's right answers. The first is trained."""
    texts = [record.get("response", ""), *json.loads(record.get("accepted", "[]"))]
    return [text.removeprefix(THINK).lstrip() for text in texts] if network.text.opens_thought else texts


def texts_of(rows: Rows) -> TextRows:
    assert isinstance(rows, TextRows), "a language model is built only for text"
    return rows


def sequences_of(rows: Encoded) -> SequenceRows:
    assert isinstance(rows, SequenceRows), "these kinds of task encode their own rows"
    return rows


def as_language_network(network: Network) -> LanguageNetwork:
    assert isinstance(network, LanguageNetwork), "only such a network is given this kind of task"
    return network
