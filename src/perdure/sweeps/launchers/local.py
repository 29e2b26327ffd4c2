"""`hydra/launcher=local`: a pool of device slots on this machine, and fresh processes for every job."""

import logging
import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from perdure.sweeps.launchers import forkserver, worker
from perdure.sweeps.launchers.base import Launcher
from perdure.sweeps.launchers.slots import Slots, gpu_ids
from perdure.sweeps.launchers.stalls import StallWatch, signal_group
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
        self._active: dict[str, tuple[BaseProcess, list[str]]] = {}
        self._watched: dict[str, tuple[SweepJob, StallWatch]] = {}
        self._stopping = False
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
        self._slots = Slots(self._gpus or [f"cpu{number}" for number in workers], self.jobs_per_device)
        if max(needs) > len(self._slots.load):
            raise InputError(
                f"A job asks for trainer.devices={max(needs)}, and the launcher has {len(self._slots.load)}. "
                "Lower it, or raise hydra.launcher.devices."
            )
        self.capacity = len(self._slots) // max(needs)
        sharing = len(self._slots) if open_ended else min(len(self._slots), sum(needs))
        self._threads = asked_threads or max(1, cores() // sharing)

    def submit(self, jobs: Sequence[SweepJob]) -> None:
        # The widest first: started last, they would wait for several slots to come free at once.
        self._queue = sorted([*self._queue, *jobs], key=lambda job: -job.devices)

    def poll(self, timeout: float) -> dict[str, str]:
        self._fill()
        ended, self._dropped = self._dropped, {}
        wait([process.sentinel for process, _ in self._active.values()], 0 if ended else timeout)
        for name, (process, devices) in list(self._active.items()):
            job, watch = self._watched[name]
            stalled = process.exitcode is None and not self._stopping and watch.has_stalled()
            if process.exitcode is None and not stalled:
                continue
            _kill(process)  # also ranks that outlive a killed job, which would sit on its devices
            self._slots.give_back(devices)
            del self._active[name]
            if stalled and watch.may_retry:
                log.warning("Job %s %s.", name, watch.explanation())
                self.submit([job])
            else:
                ended[name] = watch.explanation() if stalled else worker.describe_exit(process.exitcode or 0)
            if process.exitcode is not None:
                process.close()
        return ended

    def running(self) -> set[str]:
        return set(self._active)

    def stop(self) -> None:
        self._dropped, self._queue = dict.fromkeys((job.name for job in self._queue), "not started"), []
        self._stopping = True
        for process, _ in self._active.values():
            process.terminate()
            signal_group(process.pid, signal.SIGCONT)  # a stopped process would never see the request

    def close(self) -> None:
        for process, _ in self._active.values():
            _kill(process)

    def _fill(self) -> None:
        """Start every waiting job that fits, so that no slot stays idle while a job could use it."""
        waiting = []
        for job in self._queue:
            devices = self._slots.take(job.devices)
            if devices is None:
                waiting.append(job)
                continue
            visible = ",".join(devices) if self._gpus else ""
            environment = {"CUDA_VISIBLE_DEVICES": visible, "OMP_NUM_THREADS": str(self._threads)}
            self._watched.setdefault(job.name, (job, StallWatch(job.folder, self.stall_seconds)))[1].restart()
            self._active[job.name] = forkserver.start(worker.run_forked, job.folder.path, environment), devices
        self._queue = waiting


def _kill(process: BaseProcess) -> None:
    process.kill()
    signal_group(process.pid, signal.SIGKILL)
    process.join(1)  # one that is stuck in a driver may not even die
