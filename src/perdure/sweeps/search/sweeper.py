"""The `hydra/sweeper` group, which decides what to run, and its default: every combination."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from perdure.sweeps.manifest import Manifest, Planned, SweepJob
from perdure.sweeps.planning.checking import Findings
from perdure.sweeps.planning.planner import Planner, refuse_keys_that_no_job_has
from perdure.system.errors import InputError


@dataclass
class Sweeper(ABC):
    params: dict[str, Any] | None = None
    share: bool = True

    @abstractmethod
    def to_check(self, planner: Planner) -> list[Planned]:
        """The jobs that must prove valid before any starts."""

    def check(self, jobs: Sequence[Planned], findings: Findings) -> None:
        """Raise InputError if it cannot work with these jobs. The sweep has no folder yet."""

    @abstractmethod
    def begin(self, manifest: Manifest, checked: list[Planned] | None, findings: Findings) -> None:
        """Start in a new folder, with what `to_check` gave; or with None, go on in an existing one."""

    def count_jobs(self, checked: list[Planned]) -> int:
        """How many it will run, given what `to_check` gave."""
        return len(checked)

    def advance(self, ended: set[str], capacity: int) -> list[SweepJob]:
        """The jobs to start now, given the names of those that have ended: new ones, or paused ones that go on."""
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
        if not all(isinstance(case, dict) for case in self.cases or ()):
            raise InputError("Each of hydra.sweeper.cases must be a table of KEY: VALUES, like params.")
        planned, errors = [], []
        for case in _with_added_options(self.cases, planner) if self.cases else [{}]:
            if own := planner.within(case) if self.cases else planner:
                planned += own.plan(_points(own), strict=False)
                refuse_keys_that_no_job_has([{k: e for k, e in job.items() if k in case} for job in own.key_errors])
                errors += own.key_errors
        if not planned:
            raise InputError("The command line rules out every one of this sweep's cases.")
        refuse_keys_that_no_job_has(errors)
        return planned

    def begin(self, manifest: Manifest, checked: list[Planned] | None, findings: Findings) -> None:
        manifest.add(checked or [])


def _points(planner: Planner) -> list[dict[str, str]]:
    axes: dict[str, list[str | None]] = {}
    for key, override in planner.axes.items():
        if not override.is_discrete_sweep():
            raise InputError(f"{override.input_line} is no list of values. Search it with hydra/sweeper=tpe.")
        axes[key] = list(override.sweep_string_iterator())
        if not axes[key]:
            raise InputError(f"{override.input_line} has no values.")
    for key, added in planner.added.items():  # None leaves a key that was no axis as the first jobs have it
        axes[key] = list(dict.fromkeys([*axes.get(key, [None]), *added]))
    points = (zip(axes, point, strict=True) for point in product(*axes.values()))
    return [{key: value for key, value in point if value is not None} for point in points]


def _with_added_options(cases: list[Any], planner: Planner) -> list[Any]:
    """An added option that no case names joins each case's other options, but not its values, which suit its own."""
    for group in filter(planner.is_group, planner.added):
        named = {option for case in cases for option in planner.options(case, group)}
        if new := ",".join(option for option in planner.added[group] if option not in named):
            choices = [{k: v for k, v in case.items() if planner.is_group(k)} for case in cases if group in case]
            cases = [*cases, *{str(own | {group: new}): own | {group: new} for own in choices}.values()]
    return cases
