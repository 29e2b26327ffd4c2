"""Arrays on disk, so that the jobs of a sweep compute large data's tokens and frozen features once between them."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock
import numpy as np
import safetensors.numpy

from perdure.data import cache
from perdure.storage.files import write_atomically
from perdure.system import heartbeat
from perdure.system.errors import RunError

# Part of the key. Raise it whenever the same rows and settings would give other arrays.
_VERSION = b"2"
_POLL_SECONDS = 0.2

Arrays = dict[str, np.ndarray]
#: A key, which must hold everything that some arrays depend on, and the function that computes them.
Entry = tuple[Iterable[bytes], Callable[[], Arrays]]

_small_arrays = cache.InMemory[Arrays]()


def cached(key: Iterable[bytes], compute: Callable[[], Arrays], on_disk: bool) -> Arrays:
    """One entry of tokens. Unless it is `on_disk`, only this process remembers it."""
    if on_disk:
        cache.announce("The data is large, so its tokens are", "tokens")
        return shared("tokens", [(key, compute)])[0]
    if (arrays := _small_arrays.get(digest := _digest(key))) is None:
        arrays = compute()
        _small_arrays.keep(digest, arrays, sum(array.nbytes for array in arrays.values()))
    return {name: array.copy() for name, array in arrays.items()}


def shared(kind: str, entries: Sequence[Entry]) -> list[Arrays]:
    """Each entry's arrays. Processes that want the same ones divide the work: each skips what another is computing."""
    files = [cache.folder(kind) / f"{_digest(key)}.safetensors" for key, _ in entries]
    found: dict[int, Arrays] = {}
    patience = 0.0
    while len(found) < len(entries):
        for number, (_, compute) in enumerate(entries):
            if number not in found:
                with suppress(filelock.Timeout):
                    found[number] = _read_or_compute(files[number], compute, patience)
        patience = _POLL_SECONDS
        heartbeat.beat()
    return [found[number] for number in range(len(entries))]


def _digest(key: Iterable[bytes]) -> str:
    digest = hashlib.sha256(_VERSION)
    for part in key:
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:32]


def _read_or_compute(path: Path, compute: Callable[[], Arrays], patience: float) -> Arrays:
    """A cache that cannot be used is done without."""
    with ExitStack() as held:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(path.with_suffix(".lock"), timeout=patience))
        except filelock.Timeout:
            raise
        except OSError:
            return compute()
        with suppress(OSError, safetensors.SafetensorError):
            return safetensors.numpy.load_file(path)
        arrays = compute()
        with suppress(RunError):
            write_atomically(path, safetensors.numpy.save(arrays))
        return arrays
