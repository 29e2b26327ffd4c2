"""From a sweep's overrides to the settings of its jobs."""

from collections.abc import Mapping, Sequence
from contextlib import chdir
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig

from perdure.configuration.loader import ROOT_CONFIG, Loader, UnknownKey, parse_overrides
from perdure.configuration.settings import resolve
from perdure.sweeps.manifest import Planned, Recipe
from perdure.sweeps.progress import counted
from perdure.system.errors import InputError

#: For each key that a job was given, the error that says it has no such key, or None if it has.
KeyErrors = dict[str, UnknownKey | None]


class Planner:
    """`axes` are the overrides with several values, from the sweeper's `params` and then the command line."""

    def __init__(self, recipe: Recipe, case: Mapping[str, Any] | None = None, loader: Loader | None = None) -> None:
        """The values of a `case` go between those two, and are named in its jobs' labels even if they are single."""
        self._recipe, self._loader = recipe, loader or Loader(recipe.config_dir)
        self._working_dir = recipe.working_dir if Path(recipe.working_dir).is_dir() else "."
        params = [f"{key}={value}" for key, value in {**(recipe.sweeper.get("params") or {}), **(case or {})}.items()]
        self.given = {o.key_or_group: o for o in parse_overrides(recipe.overrides, self._loader)}
        latest = {o.key_or_group: o for o in parse_overrides([*params, *recipe.overrides], self._loader)}
        self.axes: dict[str, Override] = {o.get_key_element(): o for o in latest.values() if o.is_sweep_override()}
        for key in self.axes:
            if key.lstrip("+").startswith("hydra") or key in ("out", "sweep"):
                raise InputError(f"{key} belongs to the whole sweep, so it takes one value.")
        for key, override in latest.items():
            if override.is_delete() and key.startswith("trainer"):
                raise InputError(
                    f"~{key} cannot be removed from a sweep, which places its jobs by it. Give it a value."
                )
        self._fixed = {key: o.input_line or "" for key, o in latest.items() if not o.is_sweep_override()}
        self._named = {key: self._fixed[key].partition("=")[2] for key in case or () if key in self._fixed}
        self._spelling = {key: override.get_key_element() for key, override in latest.items()}
        #: What `perdure extend` has added to the axes, or as new ones.
        self.added = {self._spelling.get(key.lstrip("+"), key): values for key, values in recipe.added.items()}

    @cached_property
    def _launcher(self) -> Any:
        return self._loader.load_configuration(ROOT_CONFIG, self._recipe.overrides, RunMode.MULTIRUN).hydra.launcher

    def is_group(self, key: str) -> bool:
        return self._loader.repository.group_exists(key)

    def options(self, case: Mapping[str, Any], group: str) -> list[str]:
        """The options of `group` that `case` names."""
        return values_of(parse_overrides([f"{group}={case[group]}"], self._loader)[0]) if group in case else []

    def within(self, case: Mapping[str, Any]) -> "Planner | None":
        """The planner of one case. None if the command line has chosen other options of a group that it sets."""
        groups = {key for key in case if self.is_group(key)}
        for group in groups & self.given.keys():
            chosen = [*values_of(self.given[group]), *self.added.get(group, ())]
            kept = [option for option in self.options(case, group) if option in chosen]
            if not kept:
                return None
            case = {**case, group: ",".join(kept)}
        lines = [o.input_line or "" for key, o in self.given.items() if key not in groups]
        added = {key: values for key, values in self.added.items() if key not in groups}
        return Planner(replace(self._recipe, overrides=lines, added=added), case, self._loader)

    def plan(self, points: Sequence[Mapping[str, str]], strict: bool = True) -> list[Planned]:
        """A job for each choice of values on the axes.

        A key that only some jobs have, like `method.strength`, is left out of the others. With `strict`, one
        that no job has is an error.
        """
        planned = []
        self.key_errors: list[KeyErrors] = []  # of each job
        with chdir(self._working_dir):
            for point in counted(points, "Planned"):
                config, errors = self._compose(point)
                if config.hydra.launcher != self._launcher:
                    raise InputError("A swept option sets hydra/launcher, which belongs to the whole sweep.")
                values = {key.lstrip("+"): value for key, value in {**self._named, **point}.items()}
                swept = {key: value for key, value in values.items() if not errors.get(key)}
                planned.append(Planned(swept, resolve(config, in_a_sweep=True) | {"out": None}))
                self.key_errors.append(errors)
        if strict:
            refuse_keys_that_no_job_has(self.key_errors)
        return planned

    def _compose(self, point: Mapping[str, str]) -> tuple[DictConfig, KeyErrors]:
        """A job's config, from which the keys that it lacks are left out."""
        lines = self._fixed | {key.lstrip("+"): f"{key}={text}" for key, text in point.items()}
        errors: KeyErrors = dict.fromkeys(lines)
        while True:
            try:
                return self._loader.compose([line for key, line in lines.items() if not errors[key]]), errors
            except UnknownKey as error:
                if error.key not in lines or errors[error.key]:
                    raise
                errors[error.key] = error


def refuse_keys_that_no_job_has(jobs: Sequence[KeyErrors]) -> None:
    """Raise the error of a key that is unknown to every job that was given it."""
    known = {key for job in jobs for key, error in job.items() if not error}
    if errors := [error for job in jobs for key, error in job.items() if error and key not in known]:
        raise max(errors, key=lambda error: len(str(error)))  # the most help


def values_of(override: Override) -> list[str]:
    return list(override.sweep_string_iterator()) if override.is_discrete_sweep() else [str(override.value())]
