"""Objectives for a language model: generating a response or a label, and modelling plain text."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from perdure.data.rows import Batch, Encoded, Rows
from perdure.data.texts import Ragged, RaggedBuilder, TextRows
from perdure.data.token_cache import Arrays, cached
from perdure.data.windows import Windows
from perdure.errors import InputError
from perdure.models.hf_language import LanguageNetwork
from perdure.models.network import Network
from perdure.objectives import prompts
from perdure.objectives.base import IGNORED, CrossEntropy, Outputs, Prediction
from perdure.objectives.text_metrics import METRICS, exact_match, metric_function
from perdure.warning_log import warn

_Pairs = Iterator[tuple[list[list[int]], list[list[int]], int]]  # prompts, responses, how many were truncated


@dataclass
class SequenceRows(Encoded):
    """The loss is on the responses alone."""

    prompts: Ragged
    responses: Ragged
    pad_id: int
    truncated: int
    references: list[str] | None = None

    @classmethod
    def build(cls, key: Any, rows: TextRows, network: Network, pairs: _Pairs) -> "SequenceRows":
        def compute() -> Arrays:
            builders, truncated = (RaggedBuilder(), RaggedBuilder()), 0
            for *parts, cut in pairs:
                truncated += cut
                for builder, part in zip(builders, parts, strict=True):
                    builder.extend(part)
            arrays = {f"{n}.{k}": v for n, b in enumerate(builders) for k, v in vars(b.build()).items()}
            return arrays | {"truncated": np.array([truncated])}

        model = [
            network.text.tokenizer_id,
            network.text.max_length,
            network.text.positions,
            network.text.chat,
            network.text.encoder_decoder,
        ]
        settings = [json.dumps([key, model, network.text.end_id]).encode(), rows.targets.numpy().tobytes()]
        arrays = cached(chain(settings, rows.content()), compute, rows.lasting)
        first, second = (Ragged(arrays[f"{n}.flat"], arrays[f"{n}.starts"]) for n in range(2))
        network.check_tokens(first.flat)
        network.check_tokens(second.flat)
        return cls(torch.zeros(len(first.starts) - 1), first, second, network.text.pad_id, int(arrays["truncated"][0]))

    def inputs(self, indices: np.ndarray) -> dict[str, Tensor]:
        names = ("input_ids", "attention_mask", "response_ids", "response_mask")
        tensors = (*self.prompts.padded(indices, self.pad_id), *self.responses.padded(indices, self.pad_id))
        return dict(zip(names, tensors, strict=True))

    def batch(self, indices: np.ndarray) -> Batch:
        inputs = self.inputs(indices)
        targets = inputs["response_ids"].masked_fill(inputs["response_mask"] == 0, IGNORED)
        return Batch(
            inputs, targets, len(indices), references=self.references and [self.references[i] for i in indices]
        )

    def terms(self, indices: np.ndarray) -> int:
        return int((self.responses.starts[indices + 1] - self.responses.starts[indices]).sum())

    def lengths(self) -> np.ndarray:
        return self.prompts.lengths() + self.responses.lengths()

    def truncated_rows(self) -> int:
        return self.truncated


@dataclass
class Generation(CrossEntropy):
    """Prompt → response, scored on what greedy decoding writes. With `answers`, the response is a class's name."""

    kind: ClassVar[str] = "generation"
    scored_by: str = "exact_match"
    template: str = "{prompt}"
    constants: dict[str, str] = field(default_factory=dict)  # for the template's {task} and {options}
    answers: list[str] = field(default_factory=list)
    max_new_tokens: int = 0
    temperature: float = 0.0  # for `predict` alone

    @property
    def metric(self) -> str:
        return "accuracy" if self.answers else self.scored_by

    def sized(self, splits: Sequence[Rows], network: Network) -> "Generation":
        """With room to generate the task's longest response. No prompt then depends on its own response."""

        def survey() -> Arrays:
            longest, unwritable = 0, 0
            for texts in (
                [self.answers] if self.answers else (c["response"] for r in splits for c in _texts(r).chunks())
            ):
                tokens = prompts.response_tokens(network, texts, self.template)
                written = network.tokenizer.batch_decode([row[:-1] for row in tokens], skip_special_tokens=True)
                longest = max(longest, *map(len, tokens))
                unwritable += sum(
                    METRICS.get(self.scored_by, exact_match)(*pair) < 1 for pair in zip(written, texts, strict=True)
                )
            return {"found": np.array([longest, unwritable])}

        settings = json.dumps(
            [asdict(self), network.text.tokenizer_id, network.text.chat, network.text.encoder_decoder]
        ).encode()
        key = chain([settings], *(rows.content() for rows in splits))
        room, unwritable = cached(key, survey, _texts(splits[0]).lasting)["found"].tolist()
        if unwritable:
            warn(
                "Task '%s': this model's tokenizer cannot spell %d of the %s, so those can never score in full.",
                *(self.constants["task"], unwritable, "labels" if self.answers else "responses"),
            )
        if network.text.positions is not None and room >= network.text.positions:
            raise InputError(
                f"Task '{self.constants['task']}' has a response of {room} tokens, and the model takes "
                f"{network.text.positions} in all. Responses are never cut: shorten or remove that row."
            )
        return replace(self, max_new_tokens=room)

    def encode(self, rows: Rows, network: Network) -> Encoded:
        texts = _texts(rows)
        if self.answers:
            references = [self.answers[label] for label in texts.targets.tolist()]
        else:
            references = [
                text for chunk in texts.chunks() for text in chunk.get("response") or [""] * len(chunk["prompt"])
            ]
        encoded = SequenceRows.build(asdict(self), texts, network, self._pairs(texts, references, network))
        return replace(encoded, references=references)

    def _pairs(self, rows: TextRows, references: list[str], network: Network) -> _Pairs:
        limit, done = network.text.max_length, 0
        if network.text.positions is not None and not network.text.encoder_decoder:
            limit = min(limit, network.text.positions - self.max_new_tokens)
        for chunk in rows.chunks():
            chunk.pop("response", None)
            values = [dict(zip(chunk, row, strict=True)) for row in zip(*chunk.values(), strict=True)]
            tokens, truncated = prompts.prompt_tokens(network, self.template, self.constants, values, limit)
            responses = prompts.response_tokens(network, references[done : done + len(values)], self.template)
            done += len(values)
            yield tokens, responses, truncated

    def score(self, network: Network, batch: Batch, outputs: Outputs) -> tuple[Tensor | float, Tensor | int]:
        written = _writer(network).generate(batch.inputs, self.max_new_tokens)
        return sum(map(metric_function(self.scored_by), written, batch.references or ())), len(written)

    def predict(self, network: Network, batch: Batch, outputs: Outputs, labels: Sequence[str]) -> list[Prediction]:
        return [
            {"prediction": text}
            for text in _writer(network).generate(batch.inputs, self.max_new_tokens, self.temperature)
        ]


@dataclass
class LanguageModelling(CrossEntropy):
    """Every token after a row's first is predicted. The score is the mean loss of a token, in nats."""

    kind: ClassVar[str] = "language_modelling"
    higher_is_better: ClassVar[bool] = False
    max_new_tokens: int = 48  # of a continuation, for `predict`
    random_windows: bool = False  # train on windows that start anywhere in a row

    @property
    def metric(self) -> str:
        return "loss"

    def encode(self, rows: Rows, network: Network) -> Encoded:
        encoded = SequenceRows.build(self.kind, _texts(rows), network, self._windows(_texts(rows), network))
        if not len(encoded):
            raise InputError("A split of this text has no row of two tokens or more, so there is nothing to predict.")
        return encoded

    def encode_training(self, rows: Rows, network: Network) -> Encoded:
        if not self.random_windows:
            return self.encode(rows, network)
        tokens = RaggedBuilder()
        for chunk in _texts(rows).chunks():
            tokens.extend(prompts.opening_tokens(network, chunk["text"]))
        built = tokens.build()
        network.check_tokens(built.flat)
        return Windows.over(built, network.text.max_length)

    def _windows(self, rows: TextRows, network: Network) -> _Pairs:
        """A row that is too long is cut into windows that overlap by one token, so nothing is dropped."""
        size = network.text.max_length
        for chunk in rows.chunks():
            tokens = prompts.opening_tokens(network, chunk["text"])
            windows = [row[start : start + size] for row in tokens for start in range(0, len(row) - 1, size - 1)]
            yield [window[:1] for window in windows], [window[1:] for window in windows], 0

    def continuation(self) -> Generation:
        """What new rows are given to: a text is continued, not scored."""
        return Generation(template="{prompt}", max_new_tokens=self.max_new_tokens)


def _texts(rows: Rows) -> TextRows:
    assert isinstance(rows, TextRows), "a language model is built only for text"
    return rows


def _writer(network: Network) -> LanguageNetwork:
    assert isinstance(network, LanguageNetwork), "only such a network is given this objective"
    return network
