"""The records of JSON Lines and JSON files, each with its line or row number."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perdure.errors import InputError
from perdure.tasks.reading.decoding import detect_encoding, lines, open_text

Record = tuple[int, dict[str, Any]]

# Numbers keep their spelling, so the labels 1 and "1" are one class, and 1.10 is not 1.1.
DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def json_lines(path: Path) -> Iterator[Record]:
    encoding = detect_encoding(path)
    with open_text(path, encoding) as file:
        is_a_list = file.read(200).lstrip().startswith("[")
    if is_a_list:  # JSON under the name .jsonl
        yield from json_document(path)
        return
    for number, line in enumerate(lines(path, encoding), start=1):
        if line.strip():
            record = _decode(line, path, number)
            if not isinstance(record, dict):
                raise InputError(f"{path}, line {number}: each line must hold one JSON object, in braces.")
            yield number, record


def json_document(path: Path) -> Iterator[Record]:
    """A list of objects, alone or as the only such list in an object; or JSON Lines under the name .json."""
    with open_text(path, detect_encoding(path)) as file:
        text = file.read(1 << 21).lstrip()
        first, _, rest = text.partition("\n")
        if not text or (first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{")):
            yield from json_lines(path)
            return
        content = _decode(text + file.read(), path, None)
    if isinstance(content, dict):
        lists = [
            value for value in content.values() if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        content = lists[0] if len(lists) == 1 else [content]
    for number, record in enumerate(content if isinstance(content, list) else [content], start=1):
        if not isinstance(record, dict):
            raise InputError(f"{path}, row {number}: the file must hold a list of JSON objects, each in braces.")
        yield number, record


def _decode(text: str, path: Path, line: int | None) -> Any:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        advice = " Each line must hold one whole object." if line else ""
        raise InputError(f"{path}, line {line or error.lineno}: not valid JSON ({error.msg}).{advice}") from None
    except RecursionError:
        raise InputError(f"{path}, line {line or 1}: the JSON is nested too deeply.") from None
