"""A plain text file as rows, for language modelling."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from perdure.errors import InputError
from perdure.tasks.reading.decoding import detect_encoding, open_text
from perdure.tasks.reading.tables import Table


def read_passages(path: Path, length: int) -> Table:
    import pyarrow

    with open_text(path, detect_encoding(path)) as file:
        # Spaces at the end of a line are invisible to whoever saved the file, and must not change a result.
        text = re.sub(r"(?<![ \t])[ \t]+(?=\n)", "", unicodedata.normalize("NFC", file.read())).strip()
    if not text or "\0" in text:
        raise InputError(f"{path} holds no plain text.")
    passages = list(_cut(text, length))
    return Table(str(path), "passage", pyarrow.table({"text": passages, "place": np.arange(1, len(passages) + 1)}))


def _cut(text: str, length: int) -> Iterator[str]:
    """Consecutive pieces of at most `length` characters, ending at a line's or a word's end where one is near."""
    start = 0
    while start < len(text):
        end = start + length
        if end < len(text):
            breaks = (text.rfind(mark, start + length // 2, end) for mark in "\n ")
            end = next((position for position in breaks if position > start), end)
        if passage := text[start:end].strip():
            yield passage
        start = end
