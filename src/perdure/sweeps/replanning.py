"""Planning further jobs from a stored sweep's recipe, so that they differ from its own only where they should."""

from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Override

from perdure.configuration.changing import derive, leaves, with_auto_restored
from perdure.configuration.loader import Loader, parse_overrides
from perdure.configuration.quoting import PATH_KEYS, as_if_alone, literal, quoted
from perdure.configuration.stored import CHANGEABLE, RELOCATABLE, check_shipped
from perdure.storage.folder import SWEEP_FILE
from perdure.sweeps import supervisor
from perdure.sweeps.manifest import Manifest, Planned, Recipe, SweepJob
from perdure.sweeps.planning.planner import Planner, values_of
from perdure.system.errors import InputError
from perdure.system.warning_log import warn


def apply_placement(manifest: Manifest, changes: list[str], config_dir: str | None) -> list[Override]:
    """Apply, in memory, the changes that say where things are or run, as resuming does. Returns the others."""
    recipe = manifest.recipe
    if config_dir is not None:
        recipe.config_dir = str(Path(config_dir).absolute())
    lines = supervisor.change_launcher(recipe, quoted(changes, in_a_sweep=True))
    loader = Loader(recipe.config_dir if Path(recipe.config_dir or "").is_dir() else None)
    overrides = parse_overrides([_from_any_folder(override) for override in parse_overrides(lines, loader)], loader)
    for key in (override.key_or_group for override in overrides):
        if key.startswith("hydra") or key in ("out", "sweep"):
            raise InputError(f"{key} belongs to the whole sweep, and cannot change. Start another with `perdure run`.")
    placing = [override.input_line or "" for override in overrides if _only_places(override, manifest.jobs)]
    supervisor.change_jobs(manifest, placing)
    return [override for override in overrides if override.input_line not in placing]


def _from_any_folder(override: Override) -> str:
    """A recipe's relative paths start from where the sweep was started, and those typed now from here."""
    if as_if_alone(override.key_or_group) not in PATH_KEYS or override.is_delete() or override.value() is None:
        return override.input_line or ""
    values = [parse_overrides([f"key={text}"])[0].value() for text in texts_of(override)]
    places = [Path(str(value)).expanduser() for value in values]
    found = [str(place.absolute()) if place.exists() else value for place, value in zip(places, values, strict=True)]
    return f"{override.get_key_element()}={','.join(map(literal, found))}"


def texts_of(override: Override) -> list[str]:
    """Its values, each as it is written in an override."""
    if override.is_sweep_override() and not override.is_discrete_sweep():
        raise InputError(f"{override.input_line} is no list of values. Separate them by commas.")
    return values_of(override) if override.is_sweep_override() else [override.get_value_element_as_str()]


def _only_places(override: Override, jobs: Sequence[SweepJob]) -> bool:
    """One path for data or a model is a move if the stored one is gone, and otherwise another value to run."""
    key = override.key_or_group
    if as_if_alone(key) not in CHANGEABLE or override.is_sweep_override() or override.is_delete():
        return False
    if as_if_alone(key) not in RELOCATABLE or key == "data_dir":
        return True
    stored = {str(leaves(job.settings).get(key)) for job in jobs}
    return len(stored) == 1 and all(Path(place).is_absolute() and not Path(place).exists() for place in stored)


class Replanner:
    """New jobs get the stored jobs' values, whatever perdure's defaults are today.

    Raises InputError if the user's own config files no longer give the jobs that the sweep has stored.
    """

    def __init__(self, manifest: Manifest, trust: bool) -> None:
        self._manifest, self._trust = manifest, trust
        if (place := manifest.recipe.config_dir) is not None and not Path(place).is_dir():
            raise InputError(f"The sweep's own config files were in {place}. Add --config-dir with their new place.")
        today = {frozenset(plan.swept.items()): plan for plan in reversed(self._plan(manifest.recipe))}
        self._today: dict[str, Planned] = {}  # by a stored job's name
        for job in manifest.jobs:
            if (plan := today.get(frozenset(job.swept.items()))) is None:
                raise self._changed(f"they no longer give its job {job.name}")
            self._today[job.name] = plan
            if place is not None:
                self._refuse_a_difference(job)

    def plan(self, recipe: Recipe) -> list[Planned]:
        """The jobs of `recipe`, each derived from the stored job that it is most like."""
        same = {self._today[job.name].identity: job for job in self._manifest.jobs}
        alike = {job.setting: job for job in reversed(self._manifest.jobs)}
        derived = []
        for plan in self._plan(recipe):
            job = same.get(plan.identity) or alike.get(plan.setting)
            if job is None:
                job = alike[plan.setting] = min(self._manifest.jobs, key=lambda job: job.distance(plan))
            derived.append(Planned(plan.swept, derive(job.settings, self._today[job.name].settings, plan.settings)))
        return derived

    def warn_of_newer_keys(self) -> None:
        """A run stores the default of each key that its config lacks, which the finished jobs could not."""
        for job in self._manifest.jobs:
            newer = sorted(leaves(self._today[job.name].settings).keys() - leaves(job.settings).keys())
            if newer and job.folder.finished_result():
                warn(
                    f"The sweep's finished jobs ran without {', '.join(newer)}. The new jobs have the default there, "
                    "and `perdure compare` lists them apart if that is a key which perdure has gained since."
                )
                return

    def _plan(self, recipe: Recipe) -> list[Planned]:
        planned = supervisor.sweeper_of(recipe).to_check(Planner(recipe))
        if not self._trust:
            check_shipped([plan.settings for plan in planned], self._manifest.path / SWEEP_FILE)
        return planned

    def _refuse_a_difference(self, job: SweepJob) -> None:
        both = with_auto_restored(job.settings), self._today[job.name].settings
        own = {key for settings in both for key in settings.get("user_settings", {}).get("given", ())}
        stored, today = map(leaves, both)
        for key, value in today.items():
            known = key in stored or key.startswith("per_task.")
            if known and key in own and as_if_alone(key) not in CHANGEABLE and stored.get(key) != value:
                raise self._changed(f"job {job.name} has {key}={stored.get(key)}, and they now give {value}")

    def _changed(self, detail: str) -> InputError:
        return InputError(
            f"The config files have changed since {self._manifest.path} was planned: {detail}. New jobs could not be "
            "pooled with its own. Restore the files, or start another sweep with `perdure run`."
        )
