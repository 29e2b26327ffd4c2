"""Refusing, before a sweep's first job starts, what any of its jobs would refuse at its own start."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from perdure.sweeps.manifest import Planned
from perdure.sweeps.progress import counted

# No check of a model reads these keys, or reads them only through the data.
_UNCHECKED = ("seed", "out", "user_settings", "benchmark")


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
    """Each data set is read only once. It imports torch, so call it in a process of its own."""
    import torch

    from perdure.building import components
    from perdure.building.config import parse
    from perdure.evaluation.probes.harness import Harness
    from perdure.evaluation.probes.reading import read_probes
    from perdure.preflight import checks
    from perdure.runs.shared_work import first_task_key

    tasks: dict[str, Any] = {}
    described: dict[str, Data] = {}
    checked, read = set(), set()
    leaders: dict[str | None, str] = {}
    followers, data_of = set(), {}
    for job in counted(jobs, "Checked"):
        settings, identity = job.settings, job.identity
        data, probes = data_key(settings), json.dumps(settings.get("probes"))
        with job.named_in_errors():
            config = parse(settings)
            if (key := first_task_key(settings, config)) and leaders.setdefault(key, identity) != identity:
                followers.add(identity)
            if data not in tasks:
                tasks[data] = components.load_tasks(config)
                described[data] = _described(tasks[data])
            if (structure := _structure_key(settings)) not in checked:
                checks.check(config, tasks[data])
                checked.add(structure)
            if probes not in read:
                read_probes(config.probes, tasks[data], config.benchmark.rules_version)
                if config.probes.lm_eval:
                    Harness(config.probes)
                read.add(probes)
        data_of[identity] = described[data]
    higher_is_better = next(iter(tasks.values()))[0].kind.higher_is_better
    return Findings(torch.cuda.device_count(), higher_is_better, frozenset(followers), data_of)


def data_key(settings: Mapping[str, Any]) -> str:
    """Equal for jobs that read the same data, whatever their seeds draw from it."""
    others = [settings.get(key) for key in ("data_dir", "earlier", "per_task")]
    return json.dumps([{**settings["benchmark"], "seed": 0}, others], sort_keys=True)


def _structure_key(settings: Mapping[str, Any]) -> str:
    """Equal for jobs that differ only in their seeds and in how large a strength is, for which one check serves."""
    sections = {key: value for key, value in settings.items() if key not in _UNCHECKED}
    if isinstance(strength := settings["method"].get("strength"), int | float):
        sections["method"] = {**settings["method"], "strength": bool(strength)}
    return json.dumps([data_key(settings), sections], sort_keys=True)


def _described(tasks: Sequence[Any]) -> Data:
    metrics = tuple(str(task.kind.metric) for task in tasks)
    return Data(
        tuple(task.name for task in tasks), metrics, frozenset(task.source or task.fingerprint for task in tasks)
    )
