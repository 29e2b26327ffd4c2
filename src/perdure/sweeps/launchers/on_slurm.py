"""`hydra/launcher=slurm`: each job is a Slurm job, through Submitit. Slurm queues, places and requeues it."""

import logging
import shutil
import subprocess
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perdure.storage.files import write_atomically
from perdure.sweeps.launchers import worker
from perdure.sweeps.launchers.base import Launcher
from perdure.sweeps.launchers.watched_job import WatchedJob
from perdure.sweeps.manifest import Planned, SweepJob
from perdure.sweeps.pausing import pause_after
from perdure.system.errors import InputError, RunError, check_choice, check_range, import_extra

log = logging.getLogger(__name__)

_SECONDS_FOR_SLURM_TO_ACT = 120.0


class SlurmTask:
    """What Submitit runs on the node."""

    job: WatchedJob | None = None

    def __init__(self, stall_seconds: float | None, seconds_to_save: float) -> None:
        self.stall_seconds, self.seconds_to_save = stall_seconds, seconds_to_save

    def __call__(self, folder: str) -> int:
        self.job = WatchedJob(Path(folder), self.stall_seconds)
        status = self.job.wait()
        if status in worker.ENDED_BY_SIGTERM:
            # Slurm is pre-empting or cancelling the job. To exit now would count as having completed it.
            time.sleep(_SECONDS_FOR_SLURM_TO_ACT)
        return status

    def checkpoint(self, folder: str) -> Any:
        """Submitit calls this on Slurm's warning, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        if self.job is not None:
            self.job.end_within(self.seconds_to_save)
        return DelayedSubmission(SlurmTask(self.stall_seconds, self.seconds_to_save), folder)


@dataclass
class SlurmLauncher(Launcher):
    partition: str | None = None
    timeout_min: int = 240
    cpus_per_device: int = 4
    mem_gb: int | None = None
    max_restarts: int = 20
    signal_delay_s: int = 120
    setup: list[str] = field(default_factory=list)
    sbatch: Any = None  # further options, by their long names
    poll_seconds: float = 10.0
    executor: str = "slurm"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("hydra.launcher.executor", self.executor, ("slurm", "local"))
        for name in ("timeout_min", "cpus_per_device", "mem_gb", "signal_delay_s"):
            check_range(f"hydra.launcher.{name}", getattr(self, name), at_least=1)
        check_range("hydra.launcher.signal_delay_s", self.signal_delay_s, below=60 * self.timeout_min)
        check_range("hydra.launcher.max_restarts", self.max_restarts, at_least=0)
        check_range("hydra.launcher.poll_seconds", self.poll_seconds, above=0)
        if not isinstance(self.sbatch, dict | None):
            raise InputError("hydra.launcher.sbatch must be like {account:lab,qos:long}.")
        self._submitit = import_extra("submitit", "slurm", "hydra/launcher=slurm")
        self._handles: dict[str, Any] = {}  # by job: its name in Slurm's queue, or the local executor's job
        self._queue: dict[str, str] = {}  # the state of each of the user's Slurm jobs, by name
        self._asked_at = -self.poll_seconds

    def prepare(self, jobs: Sequence[Planned], gpus: int, open_ended: bool) -> None:
        self._local_gpus = gpus
        if self.executor == "slurm":
            if not shutil.which("sbatch"):
                raise InputError("hydra/launcher=slurm finds no sbatch. Start the sweep on the cluster's login node.")
            if not self._ask_slurm():
                raise InputError("Slurm does not answer. Try again when `squeue` works.")
        elif any(int(job.settings["trainer"]["num_nodes"]) > 1 for job in jobs):
            raise InputError("trainer.num_nodes above 1 needs hydra.launcher.executor=slurm.")

    def submit(self, jobs: Sequence[SweepJob]) -> None:
        for job in jobs:
            note = job.folder.path / "slurm" / "name"
            # In the name, as a job that has just paused may still be in the queue when it is told to go on.
            goal = str(pause_after(job.folder) or "")
            earlier = note.read_text() if note.exists() else ""
            if earlier in self._queue and earlier.partition("-until-")[2] == goal:  # it outlived its sweep's process
                self._handles[job.name] = earlier
                continue
            name = f"perdure-{job.name.partition('_')[0]}-{uuid.uuid4().hex[:8]}" + (goal and f"-until-{goal}")
            write_atomically(note, name)
            task = SlurmTask(self.stall_seconds, 0.9 * self.signal_delay_s)  # which leaves time to be requeued
            try:
                handle = self._executor(job, name).submit(task, str(job.folder.path))
            except self._submitit.core.utils.FailedJobError as error:
                reason = " ".join(str(error).split())
                if job.settings["trainer"]["accelerator"] == "auto":
                    reason += ". The job asked for GPUs. On a partition without any, set trainer.accelerator=cpu."
                raise RunError(f"Slurm refused job {job.name}: {reason}") from None
            self._handles[job.name] = name if self.executor == "slurm" else handle
            self._queue[name] = "PENDING"

    def poll(self, timeout: float) -> dict[str, str]:
        time.sleep(timeout)
        if self.executor == "slurm" and time.monotonic() - self._asked_at >= self.poll_seconds:
            self._ask_slurm()
        ended = [name for name in self._handles if self._state(name) is None]
        for name in ended:
            del self._handles[name]
        return dict.fromkeys(ended, "left Slurm's queue unfinished; Slurm's own output is in its slurm/ folder")

    def running(self) -> set[str]:
        return {name for name in self._handles if self._state(name) in ("RUNNING", "COMPLETING")}

    def stop(self) -> None:
        for handle in self._handles.values():
            if self.executor == "slurm":
                subprocess.run(["scancel", "--me", f"--name={handle}"], check=False)
            else:
                handle.cancel(check=False)

    def _state(self, name: str) -> str | None:
        handle = self._handles[name]
        if self.executor == "slurm":
            return self._queue.get(handle)
        return None if handle.done() else "RUNNING"

    def _ask_slurm(self) -> bool:
        """Read the jobs' states from squeue. Submitit's own view needs Slurm's accounting, and can lag by minutes."""
        self._asked_at = time.monotonic()
        answer = subprocess.run(["squeue", "--me", "--noheader", "--format=%T %j"], capture_output=True, text=True)
        if answer.returncode:  # a busy controller; that says nothing about the jobs
            log.warning("squeue failed: %s", answer.stderr.strip())
            return False
        self._queue = {line.partition(" ")[2]: line.partition(" ")[0] for line in answer.stdout.splitlines()}
        return True

    def _executor(self, job: SweepJob, name: str) -> Any:
        folder, trainer = job.folder.path / "slurm", job.settings["trainer"]
        nodes = int(trainer["num_nodes"])
        tasks = job.devices if nodes > 1 else 1  # on one node, the job starts its ranks itself
        if self.executor == "local":
            executor = self._submitit.LocalExecutor(folder, max_num_timeout=self.max_restarts)
            gpus = job.devices if trainer["accelerator"] != "cpu" and self._local_gpus else 0
            executor.update_parameters(
                timeout_min=self.timeout_min, signal_delay_s=self.signal_delay_s, gpus_per_node=gpus
            )
            return executor
        executor = self._submitit.SlurmExecutor(folder, max_num_timeout=self.max_restarts)
        executor.update_parameters(
            job_name=name,
            partition=self.partition,
            time=self.timeout_min,
            nodes=nodes,
            ntasks_per_node=tasks,
            cpus_per_task=self.cpus_per_device * job.devices // tasks,
            gpus_per_node=None if trainer["accelerator"] == "cpu" else job.devices,
            mem=None if self.mem_gb is None else f"{self.mem_gb}G",
            signal_delay_s=self.signal_delay_s,
            setup=[f"export OMP_NUM_THREADS={self.cpus_per_device}", *self.setup],
            additional_parameters={"requeue": True, **(self.sbatch or {})},
            srun_args=[f"--cpus-per-task={self.cpus_per_device * job.devices // tasks}"],
        )
        return executor
