"""Starting and resuming a sweep: plan its jobs, check every one, and only then make folders and watch them run."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import OmegaConf

from perdure.analysis.groups import grouped
from perdure.configuration.loader import ROOT_CONFIG, Loader, parse_overrides
from perdure.configuration.old_rules import refuse_old_rules
from perdure.configuration.quoting import quoted
from perdure.configuration.settings import hydra_values
from perdure.configuration.stored import check_shipped, stored_settings
from perdure.settings.schema import component
from perdure.storage.folder import SWEEP_FILE, check_unused, claim, locked
from perdure.sweeps.launchers import forkserver
from perdure.sweeps.launchers.base import Launcher
from perdure.sweeps.launchers.foreign import ForeignLauncher
from perdure.sweeps.manifest import Manifest, Planned, Recipe
from perdure.sweeps.planning import checking
from perdure.sweeps.planning.checking import Findings
from perdure.sweeps.planning.planner import Planner
from perdure.sweeps.progress import say
from perdure.sweeps.search.sweeper import Grid, Sweeper
from perdure.sweeps.watching import watch
from perdure.system.errors import InputError

_MANY_JOBS = 50  # from here on, the wait for their check is announced
_HYDRAS_GRID = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"


def start(overrides: list[str], config_dir: str | None) -> Path:
    """Plan, check and run a new sweep. Returns its folder."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
        raise InputError("A sweep starts its jobs' ranks itself. Run it without torchrun.")
    config, recipe = _composed(overrides, config_dir)
    with hydra_values(config):
        out = config.get("out")
        out = config.hydra.sweep.dir if out is None and config.hydra.sweep.dir != "." else out
    if out is not None:
        out = str(Path(str(out)).expanduser().absolute())
        check_unused(Path(out))
    sweeper, launcher = components(recipe)
    name = config.hydra.runtime.choices.get("sweep") or "sweep"
    return run_new(recipe, sweeper, launcher, _new_jobs(sweeper, recipe), out, name)


def _new_jobs(sweeper: Sweeper, recipe: Recipe) -> list[Planned]:
    planned = sweeper.to_check(Planner(recipe))
    for job in planned:
        refuse_old_rules(job.settings)
    return planned


def run_new(
    recipe: Recipe, sweeper: Sweeper, launcher: Launcher, planned: list[Planned], out: str | None, name: str = "sweep"
) -> Path:
    """Check the jobs, claim `out` or else a new folder called `name`, and run them there."""
    with closing(launcher):
        findings = check(planned, planned, sweeper, launcher)
        sweeper.check(distinct(planned), findings)
        with claim(out, name) as path:
            manifest = Manifest(path, recipe)
            sweeper.begin(manifest, planned, findings)
            watch(manifest, sweeper, launcher, findings.followers)
    return path


def jobs_of(overrides: list[str], config_dir: str | None) -> tuple[list[Planned], int]:
    """The jobs that `start` would check, and how many it would run."""
    _, recipe = _composed(overrides, config_dir)
    sweeper = sweeper_of(recipe)
    planned = distinct(_new_jobs(sweeper, recipe))
    return planned, sweeper.count_jobs(planned)


def _composed(overrides: list[str], config_dir: str | None) -> tuple[Any, Recipe]:
    config_dir = config_dir and str(Path(config_dir).absolute())
    config = Loader(config_dir).load_configuration(ROOT_CONFIG, overrides, RunMode.MULTIRUN)
    recipe = Recipe(_plain(config.hydra.launcher), _plain(config.hydra.sweeper), overrides, config_dir, str(Path.cwd()))
    if recipe.sweeper["_target_"] == _HYDRAS_GRID:
        recipe.sweeper = {"_target_": f"{Grid.__module__}.Grid", "params": recipe.sweeper["params"]}
    return config, recipe


def resume(path: Path, changes: list[str], trust: bool) -> None:
    """Run the jobs that have not finished. `changes` may choose or set up another launcher, and move data."""
    with locked(path):
        manifest = load_trusted(path, trust)
        recipe = manifest.recipe
        for_jobs = change_launcher(recipe, quoted(changes))
        sweeper, launcher = components(recipe)
        change_jobs(manifest, for_jobs)
        to_check: list[Planned] = [job for job in manifest.jobs if job.folder.finished_result() is None]
        if sweeper.is_open_ended():
            to_check += sweeper.to_check(Planner(recipe))
            if not trust:
                check_shipped([plan.settings for plan in to_check], path / SWEEP_FILE)
        with closing(launcher):
            findings = check(to_check, manifest.jobs or to_check, sweeper, launcher)
            manifest.write_changed_configs()
            sweeper.begin(manifest, None, findings)
            watch(manifest, sweeper, launcher, findings.followers)


def load_trusted(path: Path, trust: bool) -> Manifest:
    """Without `trust`, refuse a sweep that would run code or commands from outside perdure."""
    manifest = Manifest.load(path)
    recipe, source = manifest.recipe, path / SWEEP_FILE
    if not trust:
        named = [recipe.launcher, recipe.sweeper, *(job.settings for job in manifest.jobs)]
        check_shipped(named, source)
        lines = [*recipe.overrides, *recipe.added, str(recipe.sweeper.get("params")), str(recipe.sweeper.get("cases"))]
        if any("hydra.searchpath" in line for line in lines):
            raise InputError(f"{source} sets hydra.searchpath, which imports code. To use it, add --trust.")
        if recipe.launcher.get("setup") or recipe.launcher.get("sbatch"):
            raise InputError(f"{source} holds commands or options for Slurm. To use them, add --trust.")
    return manifest


def change_jobs(manifest: Manifest, changes: list[str]) -> None:
    """Apply, in memory, the changes that resuming allows."""
    if changes:
        for job in manifest.jobs:
            job.settings = stored_settings(job.folder, changes, trust=True)
        manifest.recipe.overrides += changes
        manifest.has_changed_configs = True


def _plain(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True)


def sweeper_of(recipe: Recipe) -> Sweeper:
    if str(recipe.sweeper.get("_target_")).startswith("hydra_plugins."):
        raise InputError(
            "perdure's sweeps work with hydra/sweeper=grid, halving or tpe, not with Hydra's sweeper plugins."
        )
    return component("hydra.sweeper", Sweeper, recipe.sweeper)


def components(recipe: Recipe) -> tuple[Sweeper, Launcher]:
    sweeper = sweeper_of(recipe)
    foreign = str(recipe.launcher.get("_target_")).startswith(("hydra.", "hydra_plugins."))
    launcher = ForeignLauncher(recipe) if foreign else component("hydra.launcher", Launcher, recipe.launcher)
    return sweeper, launcher


def change_launcher(recipe: Recipe, changes: list[str]) -> list[str]:
    """Apply the changes that concern the launcher, and return the others."""
    parsed = parse_overrides(changes)
    for override in parsed:
        if override.key_or_group == "hydra/launcher":
            recipe.launcher = _plain(Loader(recipe.config_dir).compose([override.input_line or ""]).hydra.launcher)
    for override in parsed:
        if override.key_or_group.startswith("hydra.launcher."):
            recipe.launcher[override.key_or_group.removeprefix("hydra.launcher.")] = override.value()
    launcher_keys = ("hydra/launcher", "hydra.launcher.")
    return [line for line, o in zip(changes, parsed, strict=True) if not o.key_or_group.startswith(launcher_keys)]


def distinct(jobs: Sequence[Planned]) -> list[Planned]:
    """The first of the jobs that would make the same run, which is the one that gets a folder."""
    return [first for first, *_ in grouped(jobs, lambda job: job.identity).values()]


def check(jobs: Sequence[Planned], everything: Sequence[Planned], sweeper: Sweeper, launcher: Launcher) -> Findings:
    """`everything` sizes the pool, so that a resumed sweep's jobs get the threads that they would have had."""
    if not jobs:
        return Findings()
    forkserver.warm_up([job.settings[group]["_target_"] for job in jobs for group in ("benchmark", "model")])
    jobs = distinct(jobs)
    if len(jobs) >= _MANY_JOBS:
        say(f"Checking {len(jobs):,} jobs")
    findings: Findings = forkserver.call(checking.check, jobs)
    launcher.prepare(distinct(everything), findings.gpus, sweeper.is_open_ended())
    return findings
