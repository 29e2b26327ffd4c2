"""Refusing, before a sweep's first job starts, what any of its jobs would refuse at its own start."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from perdure.settings.schema import component
from perdure.sweeps.manifest import Planned
from perdure.sweeps.progress import counted
from perdure.system.errors import InputError

if TYPE_CHECKING:
    from perdure.building.config import RunConfig

_NOTES = {"out", "choices", "user_settings"}
_PARSED_ALONE = ("benchmark", "method", "optimizer", "schedule", "guard", "train")


@dataclass(frozen=True)
class Data:
    """What a job learns and is scored on."""

    tasks: tuple[str, ...]
    metrics: tuple[str, ...]
    sources: frozenset[str]  # the fingerprints by which a comparison knows the data


@dataclass(frozen=True)
class Findings:
    gpus: int = 0
    higher_is_better: bool = True
    followers: frozenset[str] = frozenset()  # the identities of the jobs whose first task an earlier job has too
    data: Mapping[str, Data] = field(default_factory=dict)  # by a job's identity


def check(jobs: Sequence[Planned]) -> Findings:
    """Each data set and model is looked at only once. It imports torch, so call it in a process of its own."""
    import torch

    from perdure.building import components
    from perdure.building.config import parse
    from perdure.evaluation.probes.harness import Harness
    from perdure.evaluation.probes.reading import read_probes
    from perdure.preflight import checks
    from perdure.runs.shared_work import first_task_key

    tasks: dict[str, Any] = {}
    described: dict[str, Data] = {}
    checked: dict[str, tuple[Mapping[str, Any], RunConfig]] = {}
    read = set()
    leaders: dict[str | None, str] = {}
    followers, data_of = set(), {}
    for job in counted(jobs, "Checked"):
        settings, identity = job.settings, job.identity
        data, probes = data_key(settings), json.dumps(settings.get("probes"))
        groups = ("model", "adapter", "growth", "replay", "tracker", "callbacks")
        whole = json.dumps([data, probes, _structure(settings["method"]), *map(settings.get, groups)])
        try:
            config = _varied(*checked[whole], settings) if whole in checked else None
            config = config or parse(settings)
            if (key := first_task_key(settings, config)) and leaders.setdefault(key, identity) != identity:
                followers.add(identity)
            if data not in tasks:
                tasks[data] = components.load_tasks(config)
                described[data] = _described(tasks[data])
            if whole not in checked:
                checks.check(config, tasks[data])
                checked[whole] = settings, config
            if probes not in read:
                read_probes(config.probes, tasks[data], config.benchmark.rules_version)
                if config.probes.lm_eval:
                    Harness(config.probes)
                read.add(probes)
        except InputError as error:
            raise InputError(f"Job {job.label}: {error}" if job.label else str(error)) from None
        data_of[identity] = described[data]
    higher_is_better = next(iter(tasks.values()))[0].objective.higher_is_better
    return Findings(torch.cuda.device_count(), higher_is_better, frozenset(followers), data_of)


def data_key(settings: Mapping[str, Any]) -> str:
    """Equal for jobs that read the same data, whatever their seeds draw from it."""
    others = [settings.get(key) for key in ("data_dir", "earlier", "per_task")]
    return json.dumps([{**settings["benchmark"], "seed": 0}, others], sort_keys=True)


def _varied(known: Mapping[str, Any], config: "RunConfig", settings: Mapping[str, Any]) -> "RunConfig | None":
    """`config`, which is that of `known`, with only the sections parsed again in which `settings` differ.

    That takes a tenth of the time. None where all must be parsed, if only to word an error.
    """
    changes: dict[str, Any] = {}
    for key in (key for key in {*known, *settings} - _NOTES if known.get(key) != settings.get(key)):
        value = settings.get(key)
        if key == "seed" and type(value) is int:
            changes[key] = value
        elif key in _PARSED_ALONE and config.auto_strength is None and key in settings:
            try:
                changes[key] = component(key, type(getattr(config, key)), value)
            except InputError:
                return None
        else:
            return None
    return replace(config, **changes)


def _structure(method: Mapping[str, Any]) -> Mapping[str, Any]:
    """Whether a shipped method fits a model does not depend on how large its strength is."""
    if str(method.get("_target_")).startswith("perdure.") and isinstance(method.get("strength"), int | float):
        return {**method, "strength": bool(method["strength"])}
    return method


def _described(tasks: Sequence[Any]) -> Data:
    metrics = tuple(str(task.objective.metric) for task in tasks)
    return Data(
        tuple(task.name for task in tasks), metrics, frozenset(task.source or task.fingerprint for task in tasks)
    )
