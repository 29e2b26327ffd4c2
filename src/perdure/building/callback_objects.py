"""Callbacks that were given as objects. Each is stored as it was at the start, for other processes to load."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import finalize

from lightning.pytorch import Callback

from perdure.building.user_callbacks import check_class
from perdure.models import pickling
from perdure.storage.objects import store
from perdure.system.errors import InputError, one_line


@dataclass
class _Pickled:
    name: str
    content: bytes
    #: The object's `_name` when a run last ended. While it has that, only runs have changed it.
    name_after_run: str | None = None


_PICKLED: dict[int, _Pickled] = {}  # by the id of a living object, which need not be hashable
_LENT: dict[str, list[Callback]] = {}  # by folder: the objects themselves, for the run that is starting


def stored_callback(path: str) -> Callback:
    """The `_target_` by which a config names one."""
    if _LENT.get(path):
        return _LENT[path].pop(0)
    return pickling.read(Path(path), "Put it back, as the run cannot go on without its callback.")


@contextmanager
def lent(callbacks: Sequence[Callback], place: Path) -> Iterator[list[dict[str, str]]]:
    """Store them, and give their entries for the config. Within the block, this process uses the objects themselves."""
    if not isinstance(callbacks, list | tuple) or any(isinstance(one, type) for one in callbacks):
        raise InputError("callbacks must be a list of objects, such as callbacks=[Mine()].")
    paths = [str(store(place, partial(_write, callback))) for callback in callbacks]
    for path, callback in zip(paths, callbacks, strict=True):
        _LENT.setdefault(path, []).append(callback)
    try:
        yield [{"_target_": f"{__name__}.{stored_callback.__name__}", "path": path} for path in paths]
    finally:
        for path, callback in zip(paths, callbacks, strict=True):
            _LENT.pop(path, None)
            for function in ("log", "log_dict"):  # which Lightning has added, and which hold the whole run
                vars(callback).pop(function, None)
            _PICKLED[id(callback)].name_after_run = _name(callback)


def _write(callback: Callback, folder: Path) -> str:
    """What an object has gathered in earlier runs does not make it another setting."""
    check_class(type(callback))
    known, name = _PICKLED.get(id(callback)), _name(callback)
    if known is None or name not in (known.name, known.name_after_run):
        try:
            known = _Pickled(pickling.content_name(callback, [type(callback)]), pickling.dumps(callback))
        except Exception as error:  # pickling raises whatever the object's own code does
            raise InputError(
                f"callbacks: {type(callback).__name__} cannot be stored with the run ({one_line(error)}). "
                "Have it open files and connections in its hooks, and not in __init__."
            ) from None
        _PICKLED[id(callback)] = known
        finalize(callback, _PICKLED.pop, id(callback), None)
    pickling.write(folder, known.content, [type(callback)])
    return known.name


def _name(callback: Callback) -> str:
    try:
        return pickling.content_name(callback, [type(callback)])
    except Exception:  # it has taken hold of something that cannot be pickled, such as a trainer
        return ""
