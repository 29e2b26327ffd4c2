"""Where the data, modules and callbacks that were given in Python are kept: each in a folder named by its content."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from perdure.storage.files import WRITE_ERRORS, give_usual_permissions
from perdure.system.errors import InputError

OBJECTS = "perdure-objects"  # beside the folders of the runs that use them


def store(place: Path, write: Callable[[Path], str]) -> Path:
    """`write` fills an empty folder and returns its name. The folder appears in `place` whole or not at all."""
    try:
        place.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=place, prefix=".partial-") as scratch:
            partial = Path(scratch, "object")
            partial.mkdir()
            final = place / write(partial)
            give_usual_permissions(partial)
            try:
                partial.rename(final)
            except OSError:
                if not final.is_dir():  # otherwise an earlier run has stored the same
                    raise
    except WRITE_ERRORS as error:
        raise InputError(f"{place} cannot be written: {error}. Set out= to a writable place.") from None
    return final


def object_name(path: object) -> str | None:
    """What identifies a stored object wherever it is. None for any other value."""
    return Path(path).name if isinstance(path, str) and Path(path).parent.name == OBJECTS else None


def found_near(run: Path, path: str) -> str:
    """Where a stored object is, if it has been moved together with the folder of its run or its sweep."""
    if (name := object_name(path)) is None or Path(path).exists():
        return path
    moved = (parent / OBJECTS / name for parent in (run.absolute(), *run.absolute().parents[:2]))
    return str(next(filter(Path.exists, moved), path))
