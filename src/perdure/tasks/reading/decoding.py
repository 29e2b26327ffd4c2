"""A text file's lines, whatever its compression, encoding and line ends, in constant memory."""

import gzip
import hashlib
import io
import json
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from perdure.errors import InputError

log = logging.getLogger(__name__)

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


def digest(path: Path) -> str:
    with open_bytes(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeError:
            raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.") from None


def detect_encoding(path: Path) -> str:
    """Unicode if the file is valid as that, else Windows-1252. No statistics decide, so no file is a guess."""
    with open_bytes(path) as file:
        found = json.detect_encoding(file.read(4))
        if not found.startswith("utf-8"):
            return found
        file.seek(0)
        text, valid, invalid = io.TextIOWrapper(file, found, errors="replace"), 0, 0
        while chunk := text.read(1 << 20):
            invalid += (broken := chunk.count("\ufffd"))
            valid += len(chunk) - len(chunk.encode("ascii", "ignore")) - broken
        file.seek(0)
        try:
            for _ in io.TextIOWrapper(text.detach(), found) if invalid else ():
                pass  # U+FFFD may be the file's own content
        except UnicodeDecodeError:
            if valid > invalid:
                raise InputError(f"{path} is UTF-8 except for {invalid} damaged characters. Mend those.") from None
            log.warning("%s is not UTF-8, and is read as Windows-1252.", path)
            return "cp1252"
    return found


def lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS + 1:
                raise too_long(f"{path}, line {number}")
            yield line.lstrip("\ufeff")  # files joined end to end keep their byte-order marks


def too_long(where: str) -> InputError:
    return InputError(f"{where}: a row may have at most {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it.")
