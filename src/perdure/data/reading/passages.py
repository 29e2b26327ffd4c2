"""A plain text file as rows, for language modelling."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from perdure.data.reading.decoding import decoded
from perdure.data.reading.tables import Table
from perdure.system.errors import InputError


def read_text(path: Path) -> str:
    # Spaces at the end of a line are invisible to whoever saved the file, and must not change a result.
    text = re.sub(r"(?<![ \t])[ \t]+(?=\n)", "", unicodedata.normalize("NFC", decoded(path))).strip()
    if not text or "\0" in text:
        raise InputError(f"{path} holds no plain text.")
    return text


def read_passages(path: Path, length: int) -> Table:
    import pyarrow

    passages = [passage for piece in _cut(read_text(path), length) if (passage := piece.strip())]
    return Table(str(path), "passage", pyarrow.table({"text": passages, "place": np.arange(1, len(passages) + 1)}))


def hold_out(text: str, places: int, length: int) -> dict[str, list[str]]:
    """A validation and a test passage at each of `places` even steps, and the stretches between them for training.

    A short text has fewer places, so that at most a fifth of it is held out.
    """
    pieces = list(_cut(text, length))
    places = min(places, len(pieces) // 10)
    splits: dict[str, list[str]] = {"train": [], "validation": [], "test": []}
    start = 0
    for place in range(places):
        at = (2 * place + 1) * len(pieces) // (2 * places)
        for texts, part in zip(splits.values(), ("".join(pieces[start:at]), pieces[at], pieces[at + 1]), strict=True):
            texts.append(part)
        start = at + 2
    splits["train"].append("".join(pieces[start:]))
    return {split: [part.strip() for part in texts if part.strip()] for split, texts in splits.items()}


def _cut(text: str, length: int) -> Iterator[str]:
    """Consecutive pieces of at most `length` characters, ending at a line's or a word's end where one is near."""
    start = 0
    while start < len(text):
        end = start + length
        if end < len(text):
            breaks = (text.rfind(mark, start + length // 2, end) for mark in "\n ")
            end = next((position for position in breaks if position > start), end)
        yield text[start:end]
        start = end
