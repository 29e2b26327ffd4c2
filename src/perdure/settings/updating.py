"""The sections `gate` and `labels`, which only `perdure update` takes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perdure.settings.schema import typed
from perdure.system.errors import InputError, check_range, suggest

SECTIONS = ("gate", "labels")
_KEYS = ("gate.path", "gate.max_drop", "labels.rename", "labels.retire")
_NAME = r"""\s*('[^']+'|"[^"]+"|[^\s'",%s][^,%s]*?)\s*"""
_ITEM = re.compile(_NAME % ("", "") + r"(?:,|\Z)")
_PAIR = re.compile(f"{_NAME % (':', ':')}:{_NAME % (':', ':')}" + r"(?:,|\Z)")

#: From a label to its new name, or to None if it is retired. A label that it lacks stays as it is.
NewNames = Mapping[str, str | None]


@dataclass
class GateSettings:
    path: str | None = None
    max_drop: float = 0.02

    def __post_init__(self) -> None:
        check_range("gate.max_drop", self.max_drop, at_least=0)


@dataclass
class LabelEdits:
    rename: dict[str, str] | None = None
    retire: list[str] | None = None

    def __post_init__(self) -> None:
        changed = {old for old, new in self.new_names().items() if old != new}
        for old, new in (self.rename or {}).items():
            if old in (self.retire or ()):
                raise InputError(f"'{old}' is in both labels.rename and labels.retire. Choose one.")
            if new in changed:
                raise InputError(
                    f"labels.rename makes '{old}' into '{new}', which this update also renames or retires, so a file "
                    f"that has '{new}' could mean either. Rename each label to its final name, or make two updates."
                )

    def new_names(self) -> dict[str, str | None]:
        return {**(self.rename or {}), **dict.fromkeys(self.retire or ())}


def followed_by(former: NewNames, edits: NewNames) -> dict[str, str | None]:
    """What has become of every name that is no longer a label, once `edits` have come after the `former` ones.

    A name that an edit gives to a label is in use again, so {a: a} lets a later file teach a retired `a` anew.
    """
    names = {old: new and edits.get(new, new) for old, new in former.items()} | dict(edits)
    return {old: new for old, new in names.items() if old not in edits.values()}


def taken_from(overrides: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The two sections as a command line sets them, and its other overrides.

    Hydra does not read them: its grammar would make a number of the label 007, and has no way to write most labels as
    a key. Repeated keys add up, since a shell makes two arguments of an unquoted labels.rename={a:x,b:x}.
    """
    gate: dict[str, Any] = {}
    rename: dict[str, str] = {}
    retire, others = list[str](), list[str]()
    for line in overrides:
        key, _, value = line.lstrip("+").partition("=")
        if key.partition(".")[0] not in SECTIONS:
            others.append(line)
        elif key not in _KEYS:
            raise InputError(f"There is no config key '{key}'. {suggest(key, _KEYS)}")
        elif value == "null" and key != "gate.max_drop":
            continue
        elif key == "labels.rename":
            for old, new in _listed(line, value, "{}", _PAIR, "{old:new,'odd, name':new}"):
                if rename.setdefault(old, new) != new:
                    raise InputError(f"labels.rename gives '{old}' two new names: '{rename[old]}' and '{new}'.")
        elif key == "labels.retire":
            retire += [label for (label,) in _listed(line, value, "[]", _ITEM, "[old,'odd, name']")]
        elif key == "gate.path":
            if not value:  # as from a variable of the shell that is not set
                raise InputError("gate.path is empty. Give it a labelled file, or leave it out.")
            gate["path"] = str(Path(_unquoted(value)).expanduser().absolute())
        else:
            gate["max_drop"] = value
    return {
        "gate": vars(typed("gate.", GateSettings, gate)),
        "labels": {"rename": rename or None, "retire": retire or None},
    }, others


def _listed(line: str, value: str, brackets: str, item: re.Pattern[str], example: str) -> Iterable[list[str]]:
    text = value.strip()
    if text.startswith(brackets[0]) and text.endswith(brackets[1]):
        text = text[1:-1].strip()
    while text:
        if text[0] in "{[" or not (found := item.match(text)):
            raise InputError(f'{line} cannot be read. Write it like "{line.partition("=")[0]}={example}".')
        yield [" ".join(_unquoted(name).split()) for name in found.groups()]
        text = text[found.end() :].strip()


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
