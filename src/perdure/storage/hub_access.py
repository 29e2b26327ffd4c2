"""What `perdure fetch` has downloaded is read from the cache from then on, without a request to the hub."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from perdure.storage.files import write_atomically

_fetched: ContextVar[list[str] | None] = ContextVar("perdure_fetched", default=None)


@contextmanager
def fetching() -> Iterator[list[str]]:
    """Within it the hub is always asked, and what is read is marked as fetched. Gives the names of those things."""
    token = _fetched.set(names := list[str]())
    try:
        yield names
    finally:
        _fetched.reset(token)


def reading_model(name: str, part: str) -> AbstractContextManager[None]:
    """The mark lies in the model's own folder of the cache, so that it is copied and deleted with that."""
    from huggingface_hub import constants

    if Path(name).is_dir():
        return nullcontext()
    return _reading(f"model {name}", Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}"), part)


def reading_data(name: str, *part: str | None) -> AbstractContextManager[None]:
    import datasets

    return _reading(f"data {name}", Path(datasets.config.HF_DATASETS_CACHE), repr((name, *part)))


@contextmanager
def _reading(name: str, folder: Path, part: str) -> Iterator[None]:
    mark, names = folder / "perdure-fetched" / hashlib.sha256(part.encode()).hexdigest()[:16], _fetched.get()
    with _offline() if names is None and mark.exists() else nullcontext():
        yield
    if names is not None:
        write_atomically(mark, f"{name}: {part}\n")
        if name not in names:
            names.append(name)


@contextmanager
def _offline() -> Iterator[None]:
    """The libraries read HF_HUB_OFFLINE from the environment only when they are imported."""
    places: list[Any] = [sys.modules.get(name) for name in ("huggingface_hub.constants", "datasets.config")]
    before = {place: place.HF_HUB_OFFLINE for place in places if place is not None}
    for place in before:
        place.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        for place, value in before.items():
            place.HF_HUB_OFFLINE = value
