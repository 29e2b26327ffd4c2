"""Hydra's basic launcher, or any launcher plugin, running perdure's job function."""

from collections.abc import Sequence
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from perdure.configuration.hydra_internals import Callbacks
from perdure.configuration.loader import ROOT_CONFIG, Loader
from perdure.configuration.quoting import literal
from perdure.sweeps.launchers import worker
from perdure.sweeps.launchers.base import Launcher
from perdure.sweeps.manifest import Recipe, SweepJob
from perdure.system.errors import Interrupted


def _task(config: DictConfig) -> int:
    status = worker.run(Path(config.out), "spawn")
    if status > 128:  # or the launcher would go on to the next job
        raise Interrupted(status - 128)
    return status


class ForeignLauncher(Launcher):
    """Wraps a Hydra launcher. That takes a batch and returns when all of it has ended, so no job is reported sooner."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._batch: list[SweepJob] = []
        self._stopped = False

    def submit(self, jobs: Sequence[SweepJob]) -> None:
        self._batch += jobs

    def poll(self, timeout: float) -> dict[str, str]:
        batch, self._batch = self._batch, []
        if self._stopped:
            return {job.name: "not started" for job in batch}
        loader = Loader(self._recipe.config_dir)
        config = loader.load_configuration(ROOT_CONFIG, self._recipe.overrides, RunMode.MULTIRUN)
        config.hydra.launcher = self._recipe.launcher
        config.hydra.sweep.dir = str(batch[0].folder.path.parent / ".hydra")
        launcher = Plugins.instance().instantiate_launcher(HydraContext(loader, Callbacks(config)), _task, config)
        returns = launcher.launch([[f"out={literal(str(job.folder.path))}"] for job in batch], initial_job_idx=0)
        return {
            job.name: worker.describe_exit(outcome.return_value if outcome.status == JobStatus.COMPLETED else 1)
            for job, outcome in zip(batch, returns, strict=True)
        }

    def running(self) -> set[str]:
        return set()

    def stop(self) -> None:
        self._stopped = True
