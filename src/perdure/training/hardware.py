"""The `trainer` config section: devices and precision, and the Lightning `Trainer` for one fit."""

import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from perdure.errors import InputError, check_choice, check_range
from perdure.processes import cores
from perdure.training import ranks

_MOST_WORKERS = 8


@dataclass
class Hardware:
    accelerator: str = "auto"
    devices: int = 1
    num_nodes: int = 1
    precision: str = "32-true"
    deterministic: bool = True
    compile: bool = False
    workers: int | None = None

    def __post_init__(self) -> None:
        self.precision = {"32": "32-true", "bf16": "bf16-mixed"}.get(self.precision, self.precision)
        check_choice("trainer.accelerator", self.accelerator, ("auto", "cpu", "gpu", "cuda"))
        check_choice("trainer.precision", self.precision, ("32-true", "bf16-mixed", "bf16-true"))
        check_range("trainer.devices", self.devices, at_least=1)
        check_range("trainer.num_nodes", self.num_nodes, at_least=1)
        check_range("trainer.workers", self.workers, at_least=0)

    def device(self) -> torch.device:
        """This process's device."""
        if self.accelerator == "cpu" or (self.accelerator == "auto" and not torch.cuda.is_available()):
            return torch.device("cpu")
        visible = torch.cuda.device_count()
        if visible < self.devices:
            raise InputError(
                f"trainer.devices={self.devices} on trainer.accelerator={self.accelerator}, but PyTorch sees "
                f"{visible} GPUs. Ask for fewer, or set trainer.accelerator=cpu."
            )
        if self.deterministic:  # it counts only if it is set before CUDA starts
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        return torch.device("cuda", _local_rank())

    def worker_count(self, device: torch.device) -> int:
        """The processes that decode images for this rank. A CPU that trains has no core to spare for any."""
        if sys.platform != "linux":  # see `data.prefetching`, which forks
            return 0
        if self.workers is not None:
            return self.workers
        return 0 if device.type == "cpu" else min(_MOST_WORKERS, max(0, cores() // self.devices - 1))

    def kernels(self, device: torch.device) -> AbstractContextManager[Any]:
        """Within it a GPU uses only kernels that repeat to the bit, if `deterministic` is set."""
        return _DETERMINISTIC if self.deterministic and device.type == "cuda" else nullcontext()

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        if self.precision == "32-true" and not torch.is_autocast_enabled(device.type):
            return nullcontext()
        # Without its cache, which would keep serving stale or graph-less copies of the trained weights.
        return torch.autocast(device.type, torch.bfloat16, self.precision != "32-true", cache_enabled=False)

    def trainer(self, device: torch.device, callbacks: Sequence[Callback], accumulate: int) -> Trainer:
        """A trainer that runs one pass over the batches that it is given, and writes and prints nothing.

        The module applies autocast itself, since scoring and Fisher passes run outside `training_step`.
        """
        placement: dict[str, Any] = {"strategy": _OneDevice(device), "devices": 1}
        if ranks.count() > 1:
            devices = [device if device.type == "cpu" else torch.device("cuda", i) for i in range(self.devices)]
            strategy = _StartedRanks(parallel_devices=devices)
            placement = {"strategy": strategy, "devices": self.devices, "num_nodes": self.num_nodes}
        trainer = Trainer(
            accelerator=device.type,
            **placement,
            plugins=[_StartedOutside()],
            callbacks=list(callbacks),
            accumulate_grad_batches=accumulate,
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
            limit_val_batches=0,
        )
        # Lightning's SIGTERM handler saves nothing and hangs the other ranks. Replacing it in a hook, the
        # public way, would leave it in place for a moment at the start of every fit.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        return trainer


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) if ranks.count() > 1 else 0


class _OneDevice(SingleDeviceStrategy):
    def teardown(self) -> None:
        """Lightning would move the model to the CPU after each fit, but a run goes on using it."""


class _StartedRanks(DDPStrategy):
    def teardown(self) -> None:
        self.model = self.lightning_module  # drop the DDP wrapper, and with it its gradient hooks


class _StartedOutside(LightningEnvironment):
    """Lightning must never start ranks itself: it would run the whole command, or sweep, again in each."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return _local_rank()

    def node_rank(self) -> int:
        return ranks.rank() // int(os.environ.get("LOCAL_WORLD_SIZE", ranks.count()))

    def teardown(self) -> None:
        """Keep the environment's rank variables for the next fit."""


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners, and its advice on choices that are deliberate here."""
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="lightning")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


@contextmanager
def using_threads(threads: int) -> Iterator[None]:
    """The last bits of a result depend on the thread count."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class _DeterministicKernels:
    """PyTorch has one switch for all threads, so the first to enter turns it on, and the last to leave puts it back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._was_on = torch.are_deterministic_algorithms_enabled()
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                if not self._was_on:
                    torch.use_deterministic_algorithms(True)
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and not self._was_on:
                torch.use_deterministic_algorithms(False)


_DETERMINISTIC = _DeterministicKernels()
