"""`perdure rerun` of a sweep: its jobs again, in a new folder."""

from dataclasses import replace
from pathlib import Path

from perdure.configuration.loader import parse_overrides
from perdure.configuration.quoting import literal
from perdure.configuration.stored import from_the_start
from perdure.storage.folder import check_unused
from perdure.sweeps import supervisor
from perdure.sweeps.manifest import Manifest, Planned, Recipe
from perdure.sweeps.replanning import Replanner, apply_placement
from perdure.sweeps.search.sweeper import Grid


def rerun(path: Path, out: Path, changes: list[str], trust: bool, config_dir: str | None = None) -> Path:
    """A change replaces a key's values, as it would have on the sweep's command line. Returns `out`."""
    check_unused(out)
    manifest = supervisor.load_trusted(path, trust)
    if not isinstance(supervisor.sweeper_of(manifest.recipe), Grid):
        manifest.recipe = _grid_of_its_jobs(manifest)
    overrides = apply_placement(manifest, changes, config_dir)
    keys = {"out", *(override.key_or_group for override in overrides)}
    lines = [o.input_line or "" for o in parse_overrides(manifest.recipe.overrides) if o.key_or_group not in keys]
    recipe = replace(
        manifest.recipe,
        overrides=[*lines, *(override.input_line or "" for override in overrides), f"out={literal(str(out))}"],
        added={key: values for key, values in manifest.recipe.added.items() if key.lstrip("+") not in keys},
    )
    sweeper, launcher = supervisor.components(recipe)
    if overrides:
        planned = Replanner(manifest, trust).plan(recipe)
    else:
        planned = [Planned(job.swept, from_the_start(job.settings)) for job in manifest.jobs]
    return supervisor.run_new(recipe, sweeper, launcher, planned, str(out))


def _grid_of_its_jobs(manifest: Manifest) -> Recipe:
    """A search would try other points, as they depend on the order in which jobs end."""
    recipe = manifest.recipe
    swept = {key for job in manifest.jobs for key in job.swept}
    params = [f"{key}={value}" for key, value in (recipe.sweeper.get("params") or {}).items()]
    given = {o.key_or_group: o for o in parse_overrides([*params, *recipe.overrides])}
    fixed = [o.input_line or "" for key, o in given.items() if key not in swept and not o.is_sweep_override()]
    cases = [{given[key].get_key_element(): value for key, value in job.swept.items()} for job in manifest.jobs]
    sweeper = {"_target_": f"{Grid.__module__}.Grid", "cases": cases, "share": recipe.sweeper.get("share", True)}
    return replace(recipe, sweeper=sweeper, overrides=fixed)
