"""Which setting won, and is that real: runs grouped over seeds, ranked on validation data, tested on test data."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from perdure.analysis import probes, task_scores
from perdure.analysis import runs as stored
from perdure.analysis.probes import Probe, ProbeScores
from perdure.analysis.runs import Run, Skipped
from perdure.analysis.statistics import LEVEL, Estimate, holm
from perdure.analysis.task_scores import Task, TaskScores
from perdure.class_metrics import CLASS_METRICS
from perdure.errors import InputError, check_choice, suggest
from perdure.metrics import METRICS, Score, is_better_high

FORMAT = 1
_VALIDATED = (*METRICS, "worst_case", *CLASS_METRICS)  # probes have only test rows
SCORES = (*_VALIDATED, "probe_change")
COSTS = (
    *("trainable_parameters", "state_bytes", "stored_examples", "train_seconds", "train_cpu_seconds"),
    *("peak_memory_bytes", "peak_gpu_memory_bytes"),
)
FEWEST_SEEDS = 3  # with two, the spread is a single number, and a chance agreement passes for certainty


@dataclass
class Difference:
    """A group's score less its baseline's, on test data, for each seed and class order that both have."""

    baseline: "Group"
    seeds: list[int]
    estimate: Estimate
    p_holm: float | None = None
    verdict: str = ""
    comparable: bool = True  # False where the two scores do not measure the same thing, and none was taken


@dataclass(eq=False)
class Group:
    """Runs that differ only by seed and by class order."""

    runs: list[Run]
    metrics: dict[str, Estimate] = field(default_factory=dict)
    validation: dict[str, Estimate] = field(default_factory=dict)
    probes: dict[Probe, ProbeScores] = field(default_factory=dict)  # empty unless all its runs have the same
    rank: int = 0
    difference: Difference | None = None

    @property
    def setting(self) -> dict[str, Any]:
        return self.runs[0].setting

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(str(message) for run in self.runs for message in run.result.get("warnings", ())))

    @property
    def has_probes(self) -> bool:
        """Whether any of its runs has, even if they cannot be pooled."""
        return any(run.result.get("probes") for run in self.runs)

    @property
    def is_class_incremental(self) -> bool:
        return self.setting.get("benchmark.scenario") == "class"

    @property
    def has_class_orders(self) -> bool:
        """Whether its runs differ by their class order."""
        return len({run.repetition[1:] for run in self.runs}) > 1

    @cached_property
    def tasks(self) -> dict[Task, TaskScores]:
        return task_scores.pool([run.result for run in self.runs])

    def shown(self, keys: Iterable[str]) -> dict[str, Any]:
        return {key: self.setting[key] for key in keys if key in self.setting}


@dataclass
class Section:
    """The groups on one source of data, best first."""

    groups: list[Group]
    keys: list[str]  # those that vary among them

    @property
    def result(self) -> dict[str, Any]:
        """One of its runs', for what they all share."""
        return self.groups[0].runs[0].result

    @property
    def tasks(self) -> list[Task]:
        return list(dict.fromkeys(task for group in self.groups for task in group.tasks))

    @property
    def has_probes(self) -> bool:
        return any(group.has_probes for group in self.groups)

    @property
    def by_probes(self) -> list[list[Group]]:
        """The groups that have probe scores, with those that have the same probes together."""
        alike: dict[frozenset[Probe], list[Group]] = {}
        for group in self.groups:
            if group.probes:
                alike.setdefault(frozenset(group.probes), []).append(group)
        return list(alike.values())


@dataclass
class Comparison:
    metric: str  # that differences are tested in
    sections: list[Section]
    skipped: list[Skipped]
    #: Whether tables follow a score with its standard deviation, in place of half its interval.
    shows_sd: bool = False

    @property
    def ranked_by(self) -> str:
        return ranking_metric(self.metric)

    @property
    def has_probes(self) -> bool:
        return any(section.has_probes for section in self.sections)

    def as_json(self) -> dict[str, Any]:
        groups = [(number, group) for number, section in enumerate(self.sections) for group in section.groups]
        keys = varying([group for _, group in groups])
        return {
            "format": FORMAT,
            "ranked_by": self.ranked_by,
            "tested_by": self.metric,
            "data": [
                {key: section.result[key] for key in ("tasks", "metric", "task_metrics", "higher_is_better")}
                | {"fingerprints": section.result["environment"]["data"]}
                for section in self.sections
            ],
            "groups": [{"data": number, **_described(group, keys)} for number, group in groups],
            "skipped": [asdict(run) | {"folder": str(run.folder)} for run in self.skipped],
        }


def compare(found: Iterable[Run | Skipped], metric: str = "average", baseline: Sequence[str] = ()) -> Comparison:
    """`baseline` holds KEY=VALUE conditions. Without any it is fine-tuning if that is there, or else the winner."""
    check_choice("--metric", metric, SCORES)
    sources: dict[Any, dict[str, dict[Any, Run]]] = {}
    skipped, found = [], list(found)
    stored.settle_benchmark_seeds([run for run in found if isinstance(run, Run)])
    for run in found:
        if isinstance(run, Skipped):
            skipped.append(run)
            continue
        seeds = sources.setdefault(run.source, {}).setdefault(_text(run.setting), {})
        if (kept := seeds.setdefault(run.repetition, run)) is run:
            continue
        repeat = run
        if run.result.get("probes") and not kept.result.get("probes"):  # it was run again, to measure more
            kept, repeat = run, kept
            seeds[run.repetition] = kept
        reason = f"the same settings and seed as {kept.folder}"
        if set(probes.probes_of(repeat.result)) != set(probes.probes_of(kept.result)):
            reason += ", but for its probes"
        skipped.append(Skipped(repeat.folder, "repeated", reason))
    sections = [
        _section([_group([seeds[seed] for seed in sorted(seeds)]) for seeds in settings.values()], metric)
        for settings in sources.values()
    ]
    if metric == "probe_change" and sections and not any(section.has_probes for section in sections):
        raise InputError("--metric probe_change needs runs with probes, and these have none. Choose another metric.")
    if metric in CLASS_METRICS and sections and not any(g.is_class_incremental for s in sections for g in s.groups):
        raise InputError(f"--metric {metric} needs runs with benchmark.scenario=class. Choose another metric.")
    wanted = _conditions(baseline, sections)
    for section in sections:
        _add_intransigence(section)
        _add_differences(section, metric, wanted)
    return Comparison(metric, sections, skipped)


def compare_folders(places: Iterable[Path], metric: str = "average", baseline: Sequence[str] = ()) -> Comparison:
    return compare(map(stored.read, stored.find(places)), metric, baseline)


def ranking_metric(metric: str) -> str:
    """Settings are never ranked on test data, so a metric that has no validation value gives way to the average."""
    return metric if metric in _VALIDATED else "average"


def varying(groups: Sequence[Group]) -> list[str]:
    """A key that only one method has, and that never changes, says no more than the method's name does."""
    values: dict[str, set[str]] = {}
    for group in groups:
        for key, value in group.setting.items():
            values.setdefault(key, set()).add(repr(value))
    keys = [
        key
        for key, found in values.items()
        if len(found) > 1 or (_is_per_task(key) and any(key not in group.setting for group in groups))
    ]
    keys = [key for key in keys if not (key.endswith("._target_") and key.partition(".")[0] in keys)]
    told_apart = {_text(group.shown(keys)) for group in groups}
    if len(told_apart) < len(groups):  # by a key that only some have: one added with +, or by a later release
        keys += [key for key in values if key not in keys and any(key not in group.setting for group in groups)]
    sections = list(dict.fromkeys(["method", *(key.partition(".")[0] for key in keys)]))
    return sorted(keys, key=lambda key: (sections.index(key.partition(".")[0]), key))


def _is_per_task(key: str) -> bool:
    """Such a key is stored only where it is set, so a run that lacks it differs from one that has it."""
    return key.startswith("per_task.")


def _text(values: Mapping[str, Any]) -> str:
    return json.dumps(values, sort_keys=True, default=str)


def _group(runs: list[Run]) -> Group:
    results, group = [run.result for run in runs], Group(runs)
    for name in _VALIDATED:
        group.metrics[name] = Estimate.of([result["metrics"].get(name) for result in results])
        group.validation[name] = Estimate.of([result["validation"]["metrics"].get(name) for result in results])
    group.probes = probes.pool(results)
    changes = [result["metrics"].get("probe_change") if group.probes else None for result in results]
    group.metrics["probe_change"] = Estimate.of(changes)
    group.metrics["intransigence"] = Estimate.of([None] * len(runs))
    for name in COSTS:
        group.metrics[name] = Estimate.of([result.get("cost", {}).get(name) for result in results])
    steps = [result["steps"] for result in results]
    group.metrics["skipped_share"] = Estimate.of([s["skipped"] / max(1, s["skipped"] + s["taken"]) for s in steps])
    return group


def _section(groups: list[Group], metric: str) -> Section:
    metric = ranking_metric(metric)
    sign = -1 if is_better_high(metric, groups[0].runs[0].result["higher_is_better"]) else 1
    groups.sort(key=lambda group: (1, 0) if (mean := group.validation[metric].mean) is None else (0, sign * mean))
    for rank, group in enumerate(groups, start=1):
        group.rank = rank
    return Section(groups, varying(groups))


def _conditions(lines: Sequence[str], sections: Sequence[Section]) -> dict[str, Any]:
    groups, wanted = [group for section in sections for group in section.groups], {}
    for line in lines:
        key, equals, text = line.partition("=")
        if not equals or not any(key in group.setting for group in groups):
            hint = suggest(key, varying(groups)) if equals else ""
            raise InputError(f"--baseline {line} must be KEY=VALUE, with a key of these runs. {hint}".strip())
        wanted[key] = text
    if wanted and not any(_meets(group, wanted) for group in groups):
        raise InputError(f"No finished run has {' and '.join(lines)}, so that cannot be the baseline.")
    return wanted


def _meets(group: Group, wanted: Mapping[str, str]) -> bool:
    def equal(value: Any, text: str) -> bool:
        try:
            return float(text) == value if isinstance(value, float) else value in (text, yaml.safe_load(text))
        except (ValueError, yaml.YAMLError):
            return False

    return all(key in group.setting and equal(group.setting[key], text) for key, text in wanted.items())


def _nearest(group: Group, candidates: Sequence[Group], keys: Sequence[str]) -> Group | None:
    """The one that differs in the fewest keys, and of those the best ranked. Never one of another scenario."""

    def distance(other: Group) -> int:
        compared = (key for key in keys if _is_per_task(key) or (key in group.setting and key in other.setting))
        return sum(group.setting.get(key) != other.setting.get(key) for key in compared)

    alike = [c for c in candidates if c.setting.get("benchmark.scenario") == group.setting.get("benchmark.scenario")]
    return min(alike, key=distance, default=None)


def _add_intransigence(section: Section) -> None:
    """The mean over tasks of joint training's score less the score when the task had just been learned.

    Not in the class scenario, where a task that has just been learned has fewer classes to be confused with.
    """
    joint = [group for group in section.groups if group.setting.get("method") == "joint"]
    sign = 1 if section.result["higher_is_better"] else -1
    for group in section.groups:
        if group.is_class_incremental:
            continue
        if group in joint or (reference := _nearest(group, joint, section.keys)) is None:
            continue
        values: list[Score] = []
        for run in group.runs:
            same_seed = [other for other in reference.runs if other.repetition == run.repetition]
            best = fmean(other.result["metrics"]["average"] for other in same_seed or reference.runs)
            learning = run.result["metrics"].get("learning")
            values.append(None if learning is None else sign * (best - learning))
        group.metrics["intransigence"] = Estimate.of(values)


def _add_differences(section: Section, metric: str, wanted: Mapping[str, str]) -> None:
    groups = section.groups
    candidates = [group for group in groups if _meets(group, wanted or {"method": "finetune"})]
    if not wanted and len(candidates) in (0, len(groups)):
        candidates = list({group.setting.get("benchmark.scenario"): group for group in reversed(groups)}.values())
    found = []
    for group in groups:
        if group not in candidates and (baseline := _nearest(group, candidates, section.keys)):
            if metric == "probe_change" and not (group.probes and group.probes.keys() == baseline.probes.keys()):
                verdict = "different probes" if group.has_probes or baseline.has_probes else "no probes"
                group.difference = Difference(baseline, [], Estimate.of([]), verdict=verdict, comparable=False)
                continue
            ours, theirs = (
                {
                    run.repetition: value
                    for run, value in zip(g.runs, g.metrics[metric].values, strict=True)
                    if value is not None
                }
                for g in (group, baseline)
            )
            pairs = [repetition for repetition in ours if repetition in theirs]
            estimate = Estimate.of([ours[pair] - theirs[pair] for pair in pairs])
            group.difference = Difference(baseline, [seed for seed, *_ in pairs], estimate)
            found.append(group.difference)
    tested = [(difference, p) for difference in found if (p := difference.estimate.p_value()) is not None]
    for (difference, _), adjusted in zip(tested, holm([p for _, p in tested]), strict=True):
        difference.p_holm = adjusted
    for difference in found:
        difference.verdict = _verdict(difference, is_better_high(metric, section.result["higher_is_better"]))


def _verdict(difference: Difference, better_high: bool) -> str:
    mean = difference.estimate.mean
    if mean is None:
        return "no seed in common"
    if len(difference.seeds) < FEWEST_SEEDS:
        return "too few seeds to tell"
    if difference.p_holm is None:
        return "no spread to test" if mean else "the same"
    if difference.p_holm >= 1 - LEVEL:
        return "cannot tell"
    return "better" if (mean > 0) == better_high else "worse"


def _described(group: Group, keys: Sequence[str]) -> dict[str, Any]:
    described = {
        "rank": group.rank,
        "config": group.shown(keys),
        "n": len(group.runs),
        "seeds": [run.seed for run in group.runs],
        "class_orders": [run.class_order for run in group.runs],
        "runs": [str(run.folder) for run in group.runs],
        "warnings": group.warnings,
        "metrics": {name: vars(estimate) for name, estimate in group.metrics.items()},
        "validation": {name: vars(estimate) for name, estimate in group.validation.items()},
        "tasks": [
            task._asdict() | {"untrained": vars(scores.untrained), "final": vars(scores.final)}
            for task, scores in group.tasks.items()
        ],
        "probes": [
            vars(probe) | {"untrained": vars(own.untrained), "final": vars(own.final), "change": vars(own.change)}
            for probe, own in group.probes.items()
        ]
        or None,
    }
    if (difference := group.difference) is None:
        return described | {"difference": None}
    tests = {"p": difference.estimate.p_value(), "p_holm": difference.p_holm, "verdict": difference.verdict}
    against = {"baseline": difference.baseline.rank, "seeds": difference.seeds}
    return described | {"difference": against | vars(difference.estimate) | tests}
