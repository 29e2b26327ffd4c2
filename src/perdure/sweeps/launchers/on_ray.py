"""`hydra/launcher=ray`: each job is a Ray task, which Ray places, and runs again if its node is lost."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perdure.storage.folder import locked
from perdure.sweeps.launchers import worker
from perdure.sweeps.launchers.base import Launcher
from perdure.sweeps.launchers.watched_job import WatchedJob
from perdure.sweeps.manifest import Planned, SweepJob
from perdure.system.errors import InputError, check_range, import_extra


class Preempted(Exception):
    """The job saved and stopped on a signal that the sweep did not send."""


def _task(folder: str, stall_seconds: float | None, stop_seconds: float) -> int:
    job = WatchedJob(Path(folder), stall_seconds)
    try:
        status = job.wait()
    finally:
        job.end_within(stop_seconds)
    if status in worker.ENDED_BY_SIGTERM:
        raise Preempted
    return status


@dataclass
class RayLauncher(Launcher):
    address: str | None = None
    cpus_per_device: int = 1
    jobs_per_device: int = 1
    max_restarts: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("hydra.launcher.cpus_per_device", self.cpus_per_device, at_least=1)
        check_range("hydra.launcher.jobs_per_device", self.jobs_per_device, at_least=1)
        check_range("hydra.launcher.max_restarts", self.max_restarts, at_least=0)
        # For a Ray that starts here. It would run jobs at nice 15, where any other work on the machine starves them.
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("RAY_worker_niceness", "0")
        self._ray = import_extra("ray", "ray", "hydra/launcher=ray")
        self._tasks: dict[Any, SweepJob] = {}  # by Ray's reference to the result
        self._deadline: float | None = None  # once it is stopping

    def prepare(self, jobs: Sequence[Planned], gpus: int, open_ended: bool) -> None:
        if any(int(job.settings["trainer"]["num_nodes"]) > 1 for job in jobs):
            raise InputError("trainer.num_nodes above 1 needs hydra/launcher=slurm.")
        try:
            self._ray.init(self.address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"hydra.launcher.address={self.address}: {str(error).splitlines()[0]}") from None
        self._has_gpus = self._ray.cluster_resources().get("GPU", 0) > 0
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        fits = []
        for job in jobs:
            need = {kind: amount for kind, amount in self._resources(job).items() if amount}
            fits.append(sum(int(min(node.get(kind, 0) / n for kind, n in need.items())) for node in nodes))
            if not fits[-1]:  # Ray would keep the task waiting for good, unless the cluster can grow
                problem = f"No node of the Ray cluster has {need} for one job."
                if self.address is None:
                    raise InputError(f"{problem} Lower trainer.devices or hydra.launcher.cpus_per_device.")
                logging.getLogger(__name__).warning("%s The job waits until one joins.", problem)
        self.capacity = max(1, min(fits))

    def submit(self, jobs: Sequence[SweepJob]) -> None:
        for job in jobs:
            need = self._resources(job)
            threads = os.environ.get("OMP_NUM_THREADS") or str(self.cpus_per_device)
            task = self._ray.remote(_task).options(
                name=job.name,
                num_cpus=need["CPU"],
                num_gpus=need["GPU"],
                max_retries=self.max_restarts,
                retry_exceptions=[Preempted],
                runtime_env={"env_vars": {"OMP_NUM_THREADS": threads}},
            )
            job.folder.heartbeat.unlink(missing_ok=True)  # one that a killed attempt left would show it as running
            self._tasks[task.remote(str(job.folder.path), self.stall_seconds, self.stop_seconds)] = job

    def poll(self, timeout: float) -> dict[str, str]:
        ended = {}
        for reference in self._ray.wait(list(self._tasks), timeout=timeout)[0]:
            job = self._tasks.pop(reference)
            try:
                ended[job.name] = worker.describe_exit(self._ray.get(reference))
            except self._ray.exceptions.RayError as error:
                ended[job.name] = f"Ray: {str(error).strip().splitlines()[-1]}"
            if self._deadline is not None:  # Ray reports a cancelled task at once, while its job may still be saving
                with suppress(InputError), locked(job.folder.path, wait=max(0, self._deadline - time.monotonic())):
                    pass
        return ended

    def running(self) -> set[str]:
        return {job.name for job in self._tasks.values() if job.folder.heartbeat.exists()}

    def stop(self) -> None:
        self._deadline = time.monotonic() + self.stop_seconds
        for reference in self._tasks:
            self._ray.cancel(reference)

    def close(self) -> None:
        self._ray.shutdown()

    def _resources(self, job: Planned) -> dict[str, float]:
        trainer = job.settings["trainer"]
        devices = int(trainer["devices"])
        on_gpu = trainer["accelerator"] in ("gpu", "cuda") or (trainer["accelerator"] == "auto" and self._has_gpus)
        share = devices if devices > 1 else 1 / self.jobs_per_device  # Ray splits only a single GPU
        return {"CPU": devices * self.cpus_per_device, "GPU": share if on_gpu else 0}
