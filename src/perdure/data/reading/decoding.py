"""A file's bytes and its text, whatever its compression, encoding and line ends."""

import gzip
import hashlib
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from perdure.system.errors import InputError
from perdure.system.warning_log import warn

MAX_ROW_CHARACTERS = 1_000_000


def suffix(path: Path) -> str:
    """The file's type: ".csv" for data.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or compress it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def digest_and_size(path: Path) -> tuple[str, int]:
    """Of its bytes, after any decompression."""
    with open_bytes(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest(), file.tell()


def decoded(path: Path) -> str:
    """The file's text, with \\n for every line end: by its byte-order mark, or else as UTF-8 or Windows-1252.

    These are named, since the detectors that guess from a text's letters sometimes misread even valid UTF-8.
    """
    from bs4.dammit import UnicodeDammit

    with open_bytes(path) as file:
        found = UnicodeDammit(file.read(), user_encodings=["utf-8", "windows-1252"])
    text, encoding = found.unicode_markup or "", found.original_encoding or "utf-8"
    is_known = encoding.startswith(("utf", "windows-1252")) and not found.contains_replacement_characters
    if text and (not is_known or "\0" in text[:4]):
        raise InputError(
            f"{path} is not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark. Save it as UTF-8."
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Only a few letters are shown, as a warning is kept with the run and a row must not be.
    if encoding == "windows-1252" and (letters := re.search(r"[^\0-\x7f]{1,4}", text)):
        line = text.count("\n", 0, letters.start()) + 1
        warn(
            f"{path} is not UTF-8, and is read as Windows-1252. If {letters[0]!r} in line {line} looks wrong, "
            "save it as UTF-8."
        )
    return text


def lines(text: str, path: Path) -> Iterator[str]:
    """The lines of `text`, one at a time and with their ends. `path` is for errors."""
    for number, line in enumerate(re.finditer(r".*\n|.+", text), start=1):
        if line.end() - line.start() > MAX_ROW_CHARACTERS + 1:
            raise too_long(f"{path}, line {number}")
        yield line[0].lstrip("\ufeff")  # files joined end to end keep their byte-order marks


def too_long(where: str) -> InputError:
    return InputError(f"{where}: a row may have at most {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it.")
