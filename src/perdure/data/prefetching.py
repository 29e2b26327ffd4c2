"""Preparing batches in worker processes, ahead of their use, so that a GPU does not wait for images to be decoded."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch.utils.data import DataLoader

T = TypeVar("T")

_FEWEST = 3  # batches, for which it pays to start workers


def prefetched(make: Callable[[int], T], count: int, workers: int) -> Iterator[T]:
    """`make(0)`, `make(1)` and so on. It must depend on its number alone, and draw from no global generator."""
    if not workers or count < _FEWEST:
        return map(make, range(count))
    loader: DataLoader[T] = DataLoader(
        range(count),  # type: ignore[arg-type]
        batch_size=None,  # so that a worker calls `collate_fn` on each number
        collate_fn=make,  # type: ignore[arg-type]
        num_workers=min(workers, count),
        worker_init_fn=_leave_signals_to_the_parent,
        multiprocessing_context="fork",  # the rows hold open files and closures, which cannot be pickled
        generator=torch.Generator(),  # or it would draw the workers' seeds from the one that dropout uses
    )
    return iter(loader)


def _leave_signals_to_the_parent(worker: int) -> None:
    """A terminal or a scheduler signals the whole group. The run then saves itself, which a dead worker would stop."""
    for signum in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def obey_the_parent() -> None:
        """After an error it ends its workers with SIGTERM, and waits for them."""
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_the_parent, daemon=True).start()
