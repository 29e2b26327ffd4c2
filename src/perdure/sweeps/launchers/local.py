"""`hydra/launcher=local`: a pool of device slots on this machine, and fresh processes for every job."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from perdure.sweeps.launchers import forkserver, worker
from perdure.sweeps.launchers.base import Launcher
from perdure.sweeps.launchers.watched_job import WatchedJob
from perdure.sweeps.manifest import Planned, SweepJob
from perdure.system.errors import InputError, check_range
from perdure.system.processes import cores

log = logging.getLogger(__name__)


@dataclass
class LocalLauncher(Launcher):
    devices: Any = None  # a list of GPU numbers, or a count of GPUs or CPU workers
    jobs_per_device: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("hydra.launcher.jobs_per_device", self.jobs_per_device, at_least=1)
        wanted = self.devices
        numbers = isinstance(wanted, list) and all(type(n) is int and n >= 0 for n in wanted)
        if not (
            wanted is None or (type(wanted) is int and wanted > 0) or (numbers and 0 < len(set(wanted)) == len(wanted))
        ):
            raise InputError(f"hydra.launcher.devices={wanted} must be a count, or different GPU numbers like [0,1].")
        self._queue: list[SweepJob] = []
        self._active: dict[str, tuple[WatchedJob, list[str]]] = {}  # with the devices that it has a slot on
        self._dropped: dict[str, str] = {}

    def prepare(self, jobs: Sequence[Planned], gpus: int, open_ended: bool) -> None:
        trainers = [job.settings["trainer"] for job in jobs]
        needs = [int(trainer["devices"]) for trainer in trainers]
        if any(int(trainer["num_nodes"]) > 1 for trainer in trainers):
            raise InputError("trainer.num_nodes above 1 needs hydra/launcher=slurm.")
        if not gpus and any(trainer["accelerator"] in ("gpu", "cuda") for trainer in trainers):
            raise InputError("trainer.accelerator asks for a GPU, but PyTorch sees none. Set it to cpu or auto.")
        on_cpu = all(trainer["accelerator"] == "cpu" for trainer in trainers) and not isinstance(self.devices, list)
        self._gpus = [] if on_cpu else gpu_ids(self.devices, gpus, os.environ)
        asked_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)
        workers = range(0) if self._gpus else range(self.devices or max(cores() // (asked_threads or 1), *needs))
        self._devices = self._gpus or [f"cpu{number}" for number in workers]
        if max(needs) > len(self._devices):
            raise InputError(
                f"A job asks for trainer.devices={max(needs)}, and the launcher has {len(self._devices)}. "
                "Lower it, or raise hydra.launcher.devices."
            )
        slots = len(self._devices) * self.jobs_per_device
        self.capacity = slots // max(needs)
        sharing = slots if open_ended else min(slots, sum(needs))
        self._threads = asked_threads or max(1, cores() // sharing)

    def submit(self, jobs: Sequence[SweepJob]) -> None:
        # The widest first: started last, they would wait for several slots to come free at once.
        self._queue = sorted([*self._queue, *jobs], key=lambda job: -job.devices)

    def poll(self, timeout: float) -> dict[str, str]:
        self._fill()
        ended, self._dropped = self._dropped, {}
        wait([job.process.sentinel for job, _ in self._active.values()], 0 if ended else timeout)
        for name, (job, _) in list(self._active.items()):
            if (status := job.poll()) is not None:
                ended[name] = worker.describe_exit(status)
                del self._active[name]
        return ended

    def running(self) -> set[str]:
        return set(self._active)

    def stop(self) -> None:
        self._dropped, self._queue = dict.fromkeys((job.name for job in self._queue), "not started"), []
        for job, _ in self._active.values():
            job.ask_to_stop()

    def close(self) -> None:
        for job, _ in self._active.values():
            job.kill()

    def _fill(self) -> None:
        """Start every waiting job that fits, so that no slot stays idle while a job could use it."""
        for job in self._queue:
            if len(devices := self._free_devices()[: job.devices]) == job.devices:
                visible = ",".join(devices) if self._gpus else ""
                environment = {"CUDA_VISIBLE_DEVICES": visible, "OMP_NUM_THREADS": str(self._threads)}
                start = partial(forkserver.start, worker.run_forked, environment)
                self._active[job.name] = WatchedJob(job.folder.path, self.stall_seconds, start), devices
        self._queue = [job for job in self._queue if job.name not in self._active]

    def _free_devices(self) -> list[str]:
        """The devices that have a free slot, the least busy first."""
        load = Counter(device for _, devices in self._active.values() for device in devices)
        return sorted((device for device in self._devices if load[device] < self.jobs_per_device), key=load.__getitem__)


def gpu_ids(wanted: Any, gpus: int, environment: Mapping[str, str]) -> list[str]:
    """The GPUs for `hydra.launcher.devices`, as CUDA_VISIBLE_DEVICES names them. Empty means CPU workers.

    Where that variable is set, numbers in `wanted` are positions in it, as they are for PyTorch.
    """
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        visible = [str(index) for index in range(gpus)]
    else:
        visible = [name.strip() for name in listed.split(",") if name.strip() not in ("", "-1")]
    if isinstance(wanted, list):
        if listed is None and not gpus:
            visible = [str(index) for index in range(max(wanted) + 1)]
        if max(wanted) >= len(visible):
            raise InputError(
                f"hydra.launcher.devices={wanted}, but {len(visible)} GPUs are visible. "
                "They are numbered from 0, within CUDA_VISIBLE_DEVICES if that is set."
            )
        visible = [visible[index] for index in wanted]
    elif wanted is not None and visible:
        if wanted > len(visible):
            raise InputError(f"hydra.launcher.devices={wanted}, but only {len(visible)} GPUs are visible.")
        visible = visible[:wanted]
    if visible and not gpus:
        log.warning("PyTorch sees no GPU. The jobs take turns on GPUs %s, but compute on the CPU.", ",".join(visible))
    return visible
