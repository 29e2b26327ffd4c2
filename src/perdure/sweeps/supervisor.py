"""A sweep from start to end: check every job, hand them to the launcher, watch them, compare them."""

import math
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import OmegaConf

from perdure.analysis import runs
from perdure.analysis.comparison import compare
from perdure.configuration import settings as stored_settings
from perdure.configuration.loader import ROOT_CONFIG, Loader, parse_overrides
from perdure.configuration.quoting import quoted
from perdure.errors import InputError, Interrupted, RunError
from perdure.processes import StopRequest
from perdure.reporting import tables
from perdure.reporting.text import number
from perdure.reporting.writing import prepare_sweep_reports, write_sweep_report
from perdure.schema import component
from perdure.storage.folder import SHARED_WORK, SWEEP_FILE, check_unused, claim, locked, resume_command
from perdure.sweeps import forkserver, worker
from perdure.sweeps.board import Board, Entry
from perdure.sweeps.foreign import ForeignLauncher
from perdure.sweeps.launcher import Launcher
from perdure.sweeps.manifest import Manifest, Planned, Recipe, SweepJob
from perdure.sweeps.planning import Planner
from perdure.sweeps.sweeper import Grid, Sweeper
from perdure.tracking.config import Tracker

_POLL_SECONDS = 0.25
_HYDRAS_GRID = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"


def start(overrides: list[str], config_dir: str | None) -> Path:
    """Plan, check and run a new sweep. Returns its folder."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
        raise InputError("A sweep starts its jobs' ranks itself. Run it without torchrun.")
    config, recipe = _composed(overrides, config_dir)
    with stored_settings.hydra_values(config):
        out = config.get("out")
        out = config.hydra.sweep.dir if out is None and config.hydra.sweep.dir != "." else out
    if out is not None:
        out = str(Path(str(out)).expanduser().absolute())
        check_unused(Path(out))
    sweeper, launcher = _components(recipe)
    planner = Planner(recipe)
    if not recipe.sweeper.get("cases") and not planner.axes.keys() & {"experiment", "benchmark", "model", "init_from"}:
        with suppress(InputError):  # all jobs need the same imports, which can go on while they are planned
            _warm_up(planner.plan([{}], strict=False))
    planned = sweeper.to_check(planner)
    with closing(launcher):
        findings = _check(planned, planned, sweeper, launcher)
        with claim(out, config.hydra.runtime.choices.get("sweep") or "sweep") as path:
            manifest = Manifest(path, recipe)
            sweeper.begin(manifest, planned, findings.higher_is_better)
            _supervise(manifest, sweeper, launcher, findings.followers)
    return path


def jobs_of(overrides: list[str], config_dir: str | None) -> tuple[list[Planned], int]:
    """The jobs that `start` would check, and how many it would run."""
    _, recipe = _composed(overrides, config_dir)
    sweeper = _sweeper(recipe)
    planned = list({job.identity: job for job in sweeper.to_check(Planner(recipe))}.values())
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
        manifest = Manifest.load(path)
        recipe = manifest.recipe
        if not trust:
            named = [recipe.launcher, recipe.sweeper, *(job.settings for job in manifest.jobs)]
            stored_settings.check_shipped(named, path / SWEEP_FILE)
            if any("hydra.searchpath" in line for line in recipe.overrides):
                raise InputError(
                    f"{path / SWEEP_FILE} sets hydra.searchpath, which imports code. To use it, add --trust."
                )
            if recipe.launcher.get("setup") or recipe.launcher.get("sbatch"):
                raise InputError(f"{path / SWEEP_FILE} holds commands or options for Slurm. To use them, add --trust.")
        for_jobs = _change_launcher(recipe, quoted(changes))
        sweeper, launcher = _components(recipe)
        unfinished = [job for job in manifest.jobs if job.folder.finished_result() is None]
        changed = manifest.jobs if for_jobs else []
        for job in changed:
            job.settings = stored_settings.stored(job.folder, for_jobs, trust=True)
        recipe.overrides += for_jobs
        to_check: Sequence[Planned] = unfinished
        if sweeper.is_open_ended():
            to_check = [*unfinished, *sweeper.to_check(Planner(recipe))]
            if not trust:
                stored_settings.check_shipped([plan.settings for plan in to_check], path / SWEEP_FILE)
        with closing(launcher):
            findings = _check(to_check, manifest.jobs or to_check, sweeper, launcher) if to_check else None
            for job in changed:
                job.folder.write_config(job.settings)
            sweeper.begin(manifest, None, findings is None or findings.higher_is_better)
            _supervise(manifest, sweeper, launcher, findings.followers if findings else frozenset())


def _plain(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True)


def _sweeper(recipe: Recipe) -> Sweeper:
    if str(recipe.sweeper.get("_target_")).startswith("hydra_plugins."):
        raise InputError("perdure's sweeps work with hydra/sweeper=grid or tpe, not with Hydra's sweeper plugins.")
    return component("hydra.sweeper", Sweeper, recipe.sweeper)


def _components(recipe: Recipe) -> tuple[Sweeper, Launcher]:
    sweeper = _sweeper(recipe)
    foreign = str(recipe.launcher.get("_target_")).startswith(("hydra.", "hydra_plugins."))
    launcher = ForeignLauncher(recipe) if foreign else component("hydra.launcher", Launcher, recipe.launcher)
    return sweeper, launcher


def _change_launcher(recipe: Recipe, changes: list[str]) -> list[str]:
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


def _warm_up(jobs: Sequence[Planned]) -> None:
    forkserver.warm_up([job.settings[group]["_target_"] for job in jobs for group in ("benchmark", "model")])


def _check(jobs: Sequence[Planned], everything: Sequence[Planned], sweeper: Sweeper, launcher: Launcher) -> Any:
    """`everything` sizes the pool, so that a resumed sweep's jobs get the threads that they would have had."""
    _warm_up(jobs)
    findings = forkserver.call(worker.check, jobs)
    launcher.prepare(list({job.identity: job for job in everything}.values()), findings.gpus, sweeper.is_open_ended())
    return findings


def _supervise(manifest: Manifest, sweeper: Sweeper, launcher: Launcher, followers: frozenset[str]) -> None:
    board, shared = Board(), manifest.path / SHARED_WORK
    prepare_sweep_reports(manifest.path)
    if sweeper.share and (len(manifest.jobs) > 1 or sweeper.is_open_ended()):
        shared.mkdir(exist_ok=True)

    def admit(jobs: Iterable[SweepJob]) -> None:
        entries = [Entry(job, "finished" if job.folder.finished_result() else "queued") for job in jobs]
        board.entries |= {entry.job.name: entry for entry in entries}
        queued = [entry.job for entry in entries if entry.state == "queued"]
        launcher.submit(sorted(queued, key=lambda job: job.identity in followers))  # so that few have to wait

    advice = f"Continue with: {resume_command(manifest.path)}"
    board.say(f"Sweep in {manifest.path}")
    with StopRequest().listening() as stop, board.open():
        admit(manifest.jobs)
        stopping, changed, deadline = False, True, math.inf
        while True:
            if stop.signum and not stopping:
                stopping, deadline = True, time.monotonic() + launcher.stop_seconds
                board.say(f"Stopping: the running jobs have {launcher.stop_seconds:g} s to save their work.")
                launcher.stop()
            if time.monotonic() > deadline:
                launcher.close()
                for name in board.named("queued", "running"):
                    board.update(name, "stopped", "it did not save in time, and will go on from its last checkpoint")
            if changed and not stopping and sweeper.is_open_ended():
                admit(sweeper.advance(board.named("finished", "failed"), launcher.capacity()))
            if not board.named("queued", "running"):
                break
            try:
                ended = launcher.poll(_POLL_SECONDS)
            except Interrupted as error:
                raise Interrupted(error.signum, advice) from None
            for name, how in ended.items():
                board.update(name, *_outcome(board.entries[name].job, how, bool(stop.signum)))
            running = launcher.running()
            for name in board.named("queued", "running"):
                board.update(name, "running" if name in running else "queued")
            board.note_waiting()
            board.refresh()
            changed = bool(ended)

    if not stop.signum and not board.named("failed"):
        shutil.rmtree(shared, ignore_errors=True)
    _conclude(manifest, sweeper, whole=not stop.signum)
    if stop.signum and (board.named("stopped") or sweeper.is_open_ended()):
        raise Interrupted(
            stop.signum,
            f"{len(board.named('finished'))} of {len(board.entries)} jobs have finished. {advice}",
        )
    if failed := [entry for entry in board.entries.values() if entry.state == "failed"]:
        lines = [f"  {entry.job.name}: {entry.detail}\n    log: {entry.job.folder.log}" for entry in failed]
        retry = f"To try them again: {resume_command(manifest.path)}"
        raise RunError("\n".join([f"{len(failed)} of {len(board.entries)} jobs failed:", *lines, retry]))


def _outcome(job: SweepJob, how: str, stopping: bool) -> tuple[str, str]:
    """An ended job's state and a line about it. Only its folder can say that it finished, never an exit status."""
    if result := job.folder.finished_result():
        return "finished", f"average {number(result['metrics']['average'])}"
    result = {}
    with suppress(InputError):
        result = job.folder.read_result() or {}
    if result.get("status") == "failed" and not how.startswith(("killed", "not started")):
        return "failed", result.get("error", how)
    if stopping:
        return "stopped", ""
    if result.get("status") == "interrupted":
        return "failed", "it was told to stop from outside the sweep, and saved its work"
    job.folder.mark_failed(how)
    return "failed", how


def _conclude(manifest: Manifest, sweeper: Sweeper, whole: bool) -> None:
    comparison = compare(runs.read(job.folder.path) for job in manifest.jobs)
    write_sweep_report(manifest.path, comparison)
    if not comparison.sections:
        return
    parts = [tables.plain(comparison).rstrip(), sweeper.conclusion(), f"Results: {manifest.path}"]
    with suppress(OSError):  # after a hang-up there is no terminal
        print("\n\n".join(filter(None, parts)), flush=True)
    trackers = [component("tracker", Tracker, job.settings["tracker"]) for job in manifest.jobs]
    if whole and (tracker := next((found for found in trackers if type(found) is not Tracker), None)):
        tracker.summarise(manifest.path)
