"""From a sweep's overrides to the settings of its jobs."""

from collections.abc import Mapping, Sequence
from contextlib import chdir
from pathlib import Path

from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig

from perdure.configuration.loader import ROOT_CONFIG, Loader, UnknownKey, parse_overrides
from perdure.configuration.settings import resolve
from perdure.errors import InputError
from perdure.sweeps.manifest import Planned, Recipe


class Planner:
    """`axes` are the overrides with several values, from the sweeper's `params` and then the command line."""

    def __init__(self, recipe: Recipe) -> None:
        self._loader = Loader(recipe.config_dir)
        self._working_dir = recipe.working_dir if Path(recipe.working_dir).is_dir() else "."
        params = [f"{key}={value}" for key, value in (recipe.sweeper.get("params") or {}).items()]
        latest = {o.key_or_group: o for o in parse_overrides([*params, *recipe.overrides], self._loader)}
        self.axes: dict[str, Override] = {o.get_key_element(): o for o in latest.values() if o.is_sweep_override()}
        for key in self.axes:
            if key.lstrip("+").startswith("hydra") or key in ("out", "sweep"):
                raise InputError(f"{key} belongs to the whole sweep, so it takes one value.")
        self._fixed = {
            key: o.input_line or "" for key, o in latest.items() if not o.is_sweep_override() and key != "out"
        }
        self._own = self._loader.load_configuration(ROOT_CONFIG, recipe.overrides, RunMode.MULTIRUN)

    def plan(self, points: Sequence[Mapping[str, str]], strict: bool = True) -> list[Planned]:
        """A job for each choice of values on the axes.

        A key that only some jobs have, like `method.strength`, is left out of the others. With `strict`, one
        that no job has is an error.
        """
        planned, unknown = [], []
        with chdir(self._working_dir):
            for point in points:
                config, missing = self._compose(point)
                if config.hydra.launcher != self._own.hydra.launcher:
                    raise InputError("A swept option sets hydra/launcher, which belongs to the whole sweep.")
                swept = {key.lstrip("+"): value for key, value in point.items() if key.lstrip("+") not in missing}
                planned.append(Planned(swept, resolve(config) | {"out": None}))
                unknown.append(missing)
        for key in unknown[0]:
            if strict and all(key in missing for missing in unknown):
                raise max((missing[key] for missing in unknown), key=lambda error: len(str(error)))  # the most help
        return planned

    def _compose(self, point: Mapping[str, str]) -> tuple[DictConfig, dict[str, UnknownKey]]:
        lines = self._fixed | {key.lstrip("+"): f"{key}={value}" for key, value in point.items()}
        missing: dict[str, UnknownKey] = {}
        while True:
            try:
                return self._loader.compose([line for key, line in lines.items() if key not in missing]), missing
            except UnknownKey as error:
                if error.key in missing or error.key not in lines:
                    raise
                missing[error.key] = error
