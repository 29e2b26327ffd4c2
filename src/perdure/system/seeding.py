"""Random streams addressed by name.

Every use of randomness (a permutation, a head's first weights, the dropout of one batch) gets a seed that
is a hash of the run's seed and of that use's address. No stream depends on how much was drawn before it,
so a resumed run needs only its position, and changing one setting does not reshuffle everything else.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(seed: int, *address: str | int) -> int:
    text = "/".join(map(str, (seed, *address)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest(), "little")


def numpy_stream(seed: int, *address: str | int) -> np.random.Generator:
    return np.random.default_rng(derive(seed, *address))


def reseed(seed: int, *address: str | int) -> None:
    """Point the global generators of PyTorch, NumPy and Python at an address."""
    value = derive(seed, *address)
    # torch.manual_seed would queue a call for every uninitialised backend, on every step.
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(value)
    np.random.seed(value)
    random.seed(value)


def generator_states() -> torch.Tensor:
    """PyTorch's, of the CPU and of this process's GPU. They change whenever a number is drawn."""
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Give the global generators back as they were, so that a caller's own draws do not repeat ours."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
