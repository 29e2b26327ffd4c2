"""Writing files so that a reader, or a crash, meets the old content or the new and never a part of either."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from perdure.system.errors import InputError, WriteFailed

_one_line = json.JSONEncoder(allow_nan=False).encode

#: What a file is to hold or, if that is too large to build in memory, a function that writes it to a path.
Content = bytes | str | Callable[[Path], None]
#: safetensors reports a full disk with an error of its own.
WRITE_ERRORS = (OSError, SafetensorError)


def write_atomically(path: Path, content: Content, keep_old_as: Path | None = None) -> None:
    """Replace `path`. With `keep_old_as` the old file moves there, once the new one is whole on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(partial, content)
        if keep_old_as is not None and path.exists():
            path.replace(keep_old_as)
        partial.replace(path)
    except WRITE_ERRORS as error:
        partial.unlink(missing_ok=True)
        raise cannot_write(path, error) from None


def write_folder(path: Path, files: Mapping[str, bytes | str]) -> None:
    """Replace a folder of files. It is whole or absent at any moment."""
    partial, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "old"))
    try:
        for leftover in (partial, old):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir(parents=True)
        for name, content in files.items():
            _write(partial / name, content)
        if path.exists():
            path.replace(old)
        partial.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        for leftover in (partial, old):
            shutil.rmtree(leftover, ignore_errors=True)


@contextmanager
def filling(out: Path) -> Iterator[Path]:
    """Gives a scratch folder, whose files go to the unused folder `out` only once all of them have been written.

    An `out` that exists is filled and not replaced, as it may be a link, a mount point or a shell's working folder.
    """
    target = Path(os.path.realpath(out))
    new_parents = [parent for parent in target.parents if not os.path.exists(parent)]  # noqa: PTH110 (never raises)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target if target.exists() else target.parent, prefix=".partial-") as place:
            partial = Path(place, "out")
            partial.mkdir()
            yield partial
            give_usual_permissions(partial)
            if target.exists():
                for child in list(partial.iterdir()):
                    child.replace(target / child.name)
            else:
                partial.replace(target)
    except WRITE_ERRORS as error:
        raise cannot_write(out, error) from None
    finally:
        for parent in new_parents:
            with suppress(OSError):  # unless it failed, they are not empty
                parent.rmdir()


def remove(path: Path) -> None:
    """A file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def give_usual_permissions(folder: Path) -> None:
    """Those that the umask gave the new folder. Only its owner may read a file that safetensors has written itself."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with suppress(OSError):  # some file systems have none to change
            path.chmod(folder.stat().st_mode & 0o666)


def cannot_write(path: Path, error: Exception) -> WriteFailed:
    cause = getattr(error, "strerror", None) or error
    return WriteFailed(
        f"{path} could not be written: {cause}. Make room there, or choose a place that can be written to."
    )


def _write(path: Path, content: Content) -> None:
    if callable(content):
        _have_written(path, content)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _have_written(path: Path, write: Callable[[Path], None]) -> None:
    """In a folder of its own, so that the next try can clear away the temporary files of one that was killed."""
    scratch = path.with_suffix(".scratch")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir()
        write(scratch / path.name)
        give_usual_permissions(scratch)
        (scratch / path.name).replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def to_json(value: Any) -> str:
    """Indented, but with each list of plain numbers on one line, so that a matrix looks like one."""
    return _indented(value, "\n") + "\n"


def _indented(value: Any, line_break: str) -> str:
    """json's own indenting is written in Python, and is slow on a large matrix."""
    inner = line_break + "  "
    if isinstance(value, dict) and value:
        items = (f"{_one_line(str(key))}: {_indented(item, inner)}" for key, item in value.items())
        return f"{{{inner}{f',{inner}'.join(items)}{line_break}}}"
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float, type(None)}:
        return f"[{inner}{f',{inner}'.join(_indented(item, inner) for item in value)}{line_break}]"
    return _one_line(value)


def readable_json(value: Any, encoding: str | None = "utf-8") -> str:
    """One line of JSON with letters outside ASCII as they are, or escaped if `encoding` cannot hold them."""
    text = json.dumps(value, ensure_ascii=False)
    try:
        text.encode(encoding or "utf-8")
    except UnicodeEncodeError:
        return json.dumps(value)
    # Some readers of lines take these for line ends.
    return re.sub("[\x85\u2028\u2029]", lambda end: f"\\u{ord(end[0]):04x}", text)


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """A JSON file whose `format` this release understands."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None
    check_format(path, content, newest)
    return content


def check_format(path: Path, content: Any, newest: int) -> None:
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} has no format version, so perdure did not write it.")
    if version > newest:
        raise InputError(f"{path} has format {version}, and this perdure reads up to {newest}. Upgrade perdure.")


def absolute(path: str | Path) -> Path:
    """A path that a user gave, which may begin with ~ or be relative."""
    return Path(path).expanduser().absolute()


def safe_name(name: str) -> str:
    """A user's text as one harmless path component."""
    return re.sub(r"[^\w.=,+-]+", "_", name).strip(".").encode()[:120].decode(errors="ignore") or "_"
