"""Pickling a user's own objects with their code, and a hash of them that is the same in every process."""

import ast
import hashlib
import inspect
import io
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import Any

from perdure.settings.moved import current_path
from perdure.storage.files import read_versioned, safe_name, to_json
from perdure.system.errors import InputError, imported, one_line

_FORMAT = 1
_PICKLE, _DESCRIPTION = "object.pkl", "object.json"
_INSTALLED = {"site-packages", "dist-packages"}
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def dumps(value: object, with_places: bool = True) -> bytes:
    """What a notebook or the running script defines goes in whole. Any other class is named by its module.

    Without `with_places`, code does not say in which file and on which lines it stood.
    """
    import dill

    class Pickler(dill.Pickler):
        def persistent_id(self, part: object) -> None:
            # dill would open the file again on loading, and so empty one that was open for writing.
            if isinstance(part, io.IOBase) and not isinstance(part, io.StringIO | io.BytesIO):
                raise TypeError(f"it holds the open file {getattr(part, 'name', '')}")

        def save(self, part: object, save_persistent_id: bool = True) -> None:
            if isinstance(part, CodeType) and not with_places:
                part = part.replace(co_filename="", co_firstlineno=1, co_linetable=b"")
            super().save(part, save_persistent_id)

    Pickler(buffer := io.BytesIO(), recurse=True).dump(value)
    return buffer.getvalue()


def loads(content: bytes) -> Any:
    import dill

    class Unpickler(dill.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module.startswith("perdure."):  # the release that stored it may have had it elsewhere
                outer, dot, inner = name.partition(".")
                module, _, outer = current_path(f"{module}.{outer}").rpartition(".")
                name = outer + dot + inner
            return super().find_class(module, name)

    # With `ignore`, an object keeps its own class, and does not get today's class of that name in __main__.
    return Unpickler(io.BytesIO(content), ignore=True).load()


def content_name(value: object, classes: Iterable[type], more: object = None) -> str:
    """Its class's name, and a hash of its state, of the code of the `classes` that it is made of, and of `more`."""
    from datasets.fingerprint import Hasher  # which leaves out addresses, and the order of sets

    placeless = loads(dumps(value, with_places=False))
    return f"{safe_name(type(value).__name__)}-{Hasher.hash([placeless, _code_hashes(classes), more])}"


def write(folder: Path, content: bytes, classes: Iterable[type]) -> None:
    """`content` is from `dumps`."""
    has_bytecode = b"_create_code" in content
    description = {"format": _FORMAT, "python": _PYTHON if has_bytecode else None, "code": _code_hashes(classes)}
    (folder / _PICKLE).write_bytes(content)
    (folder / _DESCRIPTION).write_text(to_json(description))


def read(folder: Path, remedy: str) -> Any:
    """This runs the stored code. `remedy` says what to do if the folder is gone."""
    if not (folder / _DESCRIPTION).is_file():
        raise InputError(f"{folder} is missing, or is not an object that perdure.run has stored. {remedy}")
    description = read_versioned(folder / _DESCRIPTION, _FORMAT)
    if description["python"] not in (None, _PYTHON):
        raise InputError(f"{folder} holds code of Python {description['python']}, and this is {_PYTHON}. Use that one.")
    for path, before in description["code"].items():
        if _code_hash(imported(f"In {folder}, the class", path)) != before:
            raise InputError(
                f"The code of {path} has changed since {folder} was stored, so it would not compute what it did. "
                "Put the earlier code back, or start a new run."
            )
    try:
        return loads((folder / _PICKLE).read_bytes())
    except Exception as error:  # unpickling raises whatever the stored code does
        raise InputError(f"{folder} cannot be loaded ({one_line(error)}). Is its code on PYTHONPATH?") from None


def _code_hashes(classes: Iterable[type]) -> dict[str, str]:
    """Of those that a pickle only names, and whose files the user may edit."""
    bases = {base for kind in classes for base in kind.__mro__ if base.__qualname__ == base.__name__}
    hashes = {f"{base.__module__}.{base.__name__}": _code_hash(base) for base in bases}
    return {path: found for path, found in sorted(hashes.items()) if found is not None}


def _code_hash(kind: type) -> str | None:
    """Of a class's definition and of all that it uses of its own file. Comments and layout do not count."""
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    if module is None or file is None or getattr(module, kind.__name__, None) is not kind:
        return None
    package = module.__name__.partition(".")[0]
    if package in ("__main__", "perdure", *sys.stdlib_module_names) or _INSTALLED.intersection(Path(file).parts):
        return None
    try:
        statements = ast.parse(inspect.getsource(module)).body
    except (OSError, TypeError, SyntaxError):
        return None
    wanted, used = {kind.__name__}, list[ast.stmt]()
    while new := [one for one in statements if one not in used and _names_bound(one) & wanted]:
        used += new
        wanted |= {node.id for one in new for node in ast.walk(one) if isinstance(node, ast.Name)}
    return hashlib.sha256(json.dumps(list(map(ast.unparse, used))).encode()).hexdigest()[:16]


def _names_bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return {statement.name}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return {n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return set()
