"""The `hydra/sweeper` group, which decides what to run, and its default: every combination."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import product
from typing import Any

from perdure.errors import InputError
from perdure.sweeps.manifest import Manifest, Planned, SweepJob
from perdure.sweeps.planning import Planner, refuse_keys_that_no_job_has


@dataclass
class Sweeper(ABC):
    params: dict[str, Any] | None = None
    share: bool = True

    @abstractmethod
    def to_check(self, planner: Planner) -> list[Planned]:
        """The jobs that must prove valid before any starts."""

    @abstractmethod
    def begin(self, manifest: Manifest, checked: list[Planned] | None, higher_is_better: bool) -> None:
        """Start in a new folder, with what `to_check` gave; or with None, go on in an existing one."""

    def count_jobs(self, checked: list[Planned]) -> int:
        """How many it will run, given what `to_check` gave."""
        return len(checked)

    def advance(self, ended: set[str], capacity: int) -> list[SweepJob]:
        """Add further jobs to the manifest, given the names of those that have ended. Returns them."""
        return []

    def is_open_ended(self) -> bool:
        """Whether it may add jobs to those in the manifest."""
        return False

    def conclusion(self) -> str:
        """What to print under the comparison."""
        return ""


@dataclass
class Grid(Sweeper):
    """With `cases`, a grid for each of them, which shares `params` with the others."""

    cases: list[Any] | None = None

    def to_check(self, planner: Planner) -> list[Planned]:
        if not self.cases:
            return planner.plan(_points(planner))
        if not all(isinstance(case, dict) for case in self.cases):
            raise InputError("Each of hydra.sweeper.cases must be a table of KEY: VALUES, like params.")
        planned, unknown = [], []
        for case in self.cases:
            if own := planner.within(case):
                planned += own.plan(_points(own), strict=False)
                refuse_keys_that_no_job_has([{k: e for k, e in job.items() if k in case} for job in own.unknown])
                unknown += own.unknown
        if not planned:
            raise InputError("The command line rules out every one of this sweep's cases.")
        refuse_keys_that_no_job_has(unknown)
        return planned

    def begin(self, manifest: Manifest, checked: list[Planned] | None, higher_is_better: bool) -> None:
        manifest.add(checked or [])


def _points(planner: Planner) -> list[dict[str, str]]:
    for override in planner.axes.values():
        if not override.is_discrete_sweep():
            raise InputError(f"{override.input_line} is no list of values. Search it with hydra/sweeper=tpe.")
    values = {key: list(override.sweep_string_iterator()) for key, override in planner.axes.items()}
    for key, options in values.items():
        if not options:
            raise InputError(f"{planner.axes[key].input_line} has no values.")
    return [dict(zip(values, point, strict=True)) for point in product(*values.values())]
