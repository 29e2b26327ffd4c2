"""Token arrays on disk, so that the jobs of a sweep tokenise each split once between them."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock
import numpy as np
import safetensors.numpy

from perdure.errors import RunError
from perdure.storage.files import write_atomically

# Part of the key. Raise it whenever the same rows and settings would give other tokens.
_VERSION = b"2"

Arrays = dict[str, np.ndarray]


def cached(key: Iterable[bytes], compute: Callable[[], Arrays], wanted: bool = True) -> Arrays:
    """`key` must hold everything that the arrays depend on. A cache that cannot be used is done without."""
    if not wanted:
        return compute()
    import datasets

    digest = hashlib.sha256(_VERSION)
    for part in key:
        digest.update(hashlib.sha256(part).digest())
    path = Path(datasets.config.HF_DATASETS_CACHE) / "perdure-tokens" / f"{digest.hexdigest()[:32]}.safetensors"
    with ExitStack() as held:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(path.with_suffix(".lock")))
        except OSError:
            return compute()
        with suppress(OSError, safetensors.SafetensorError):
            return safetensors.numpy.load_file(path)
        arrays = compute()
        with suppress(RunError):
            write_atomically(path, safetensors.numpy.save(arrays))
        return arrays
