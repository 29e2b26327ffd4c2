"""`perdure extend`: further values for a grid's keys, whose jobs join the sweep's folder."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from perdure.configuration.changing import with_auto_restored
from perdure.storage.folder import SWEEP_FILE, locked
from perdure.sweeps import supervisor
from perdure.sweeps.manifest import Planned, SweepJob
from perdure.sweeps.planning.checking import Findings, data_key
from perdure.sweeps.progress import say
from perdure.sweeps.replanning import Replanner, apply_placement, texts_of
from perdure.sweeps.search.sweeper import Grid
from perdure.sweeps.watching import watch
from perdure.system.errors import InputError


def extend(path: Path, changes: list[str], trust: bool, config_dir: str | None = None) -> None:
    """Add the jobs that make the grid whole with these values too, and run all that has not finished."""
    if not (path / SWEEP_FILE).is_file():
        raise InputError(
            f"{path} is not a sweep's folder: it has no {SWEEP_FILE}. To repeat one run with another seed or value, "
            "use `perdure rerun`."
        )
    with locked(path):
        manifest = supervisor.load_trusted(path, trust)
        overrides = apply_placement(manifest, changes, config_dir)
        sweeper, launcher = supervisor.components(manifest.recipe)
        if type(sweeper) is not Grid:
            raise InputError(
                f"Only a grid can be extended, and {path} chose its jobs by their scores. Run its best settings as a "
                "grid, or all of it again with `perdure rerun`."
            )
        if not overrides or any(override.is_delete() for override in overrides):
            raise InputError("Say which values to add, such as seed=3,4. `perdure resume` only finishes a sweep.")
        added = dict(manifest.recipe.added)
        for override in overrides:
            key = next((k for k in added if k.lstrip("+") == override.key_or_group), override.get_key_element())
            added[key] = list(dict.fromkeys([*added.get(key, ()), *texts_of(override)]))
        recipe = replace(manifest.recipe, added=added)

        replanner = Replanner(manifest, trust)
        there = {Planned(job.swept, with_auto_restored(job.settings)).identity for job in manifest.jobs}
        new = [plan for plan in supervisor.distinct(replanner.plan(recipe)) if plan.identity not in there]
        witnesses = _finished_on_the_same_data(manifest.jobs, new)
        unfinished = [job for job in manifest.jobs if job.folder.finished_result() is None]
        with closing(launcher):
            findings = supervisor.check([*witnesses, *unfinished, *new], [*manifest.jobs, *new], sweeper, launcher)
            for job in witnesses:
                _refuse_changed_data(job, findings)
            if new:
                replanner.warn_of_newer_keys()
            say(f"Adding {len(new)} to the sweep's {len(manifest.jobs)} jobs." if new else "It has these jobs already.")
            manifest.write_changed_configs()
            manifest.recipe = recipe
            manifest.add(new)
            watch(manifest, sweeper, launcher, findings.followers)


def _finished_on_the_same_data(jobs: Sequence[SweepJob], planned: Sequence[Planned]) -> list[SweepJob]:
    """One job for each data set that new jobs will read too."""
    wanted = {data_key(plan.settings) for plan in planned}
    finished = {data_key(job.settings): job for job in jobs if job.folder.finished_result()}
    return [job for key, job in finished.items() if key in wanted]


def _refuse_changed_data(job: SweepJob, findings: Findings) -> None:
    stored = (job.folder.finished_result() or {})["environment"].get("sources")
    if stored and set(stored) != findings.data[job.identity].sources:
        raise InputError(
            f"The data has changed since job {job.name} ran, so new jobs could not be pooled with it. "
            "Restore the data, or run the whole sweep on it with `perdure rerun`."
        )
