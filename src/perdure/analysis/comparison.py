"""Which setting won, and is that real: runs grouped over seeds, ranked on validation data, tested on test data."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from perdure.analysis import runs as stored
from perdure.analysis.runs import Run, Skipped
from perdure.analysis.statistics import LEVEL, Estimate, holm
from perdure.errors import InputError, check_choice, suggest
from perdure.metrics import METRICS, Score, is_better_high

FORMAT = 1
SCORES = (*METRICS, "worst_case")
COSTS = (
    *("trainable_parameters", "state_bytes", "stored_examples", "train_seconds", "train_cpu_seconds"),
    *("peak_memory_bytes", "peak_gpu_memory_bytes"),
)
FEWEST_SEEDS = 3  # with two, the spread is a single number, and a chance agreement passes for certainty


@dataclass
class Difference:
    """A group's score less its baseline's, on test data, for each seed that both have."""

    baseline: "Group"
    seeds: list[int]
    estimate: Estimate
    p_holm: float | None = None
    verdict: str = ""


@dataclass(eq=False)
class Group:
    """Runs that differ only by seed."""

    runs: list[Run]
    metrics: dict[str, Estimate] = field(default_factory=dict)
    validation: dict[str, Estimate] = field(default_factory=dict)
    rank: int = 0
    difference: Difference | None = None

    @property
    def setting(self) -> dict[str, Any]:
        return self.runs[0].setting

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(str(message) for run in self.runs for message in run.result.get("warnings", ())))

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


@dataclass
class Comparison:
    metric: str
    sections: list[Section]
    skipped: list[Skipped]

    def as_json(self) -> dict[str, Any]:
        groups = [(number, group) for number, section in enumerate(self.sections) for group in section.groups]
        keys = varying([group for _, group in groups])
        return {
            "format": FORMAT,
            "ranked_by": self.metric,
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
    sources: dict[Any, dict[str, dict[int, Run]]] = {}
    skipped, found = [], list(found)
    stored.settle_benchmark_seeds([run for run in found if isinstance(run, Run)])
    for run in found:
        if isinstance(run, Skipped):
            skipped.append(run)
            continue
        seeds = sources.setdefault(run.source, {}).setdefault(_text(run.setting), {})
        if (first := seeds.setdefault(run.seed, run)) is not run:
            skipped.append(Skipped(run.folder, "repeated", f"the same settings and seed as {first.folder}"))
    sections = [
        _section([_group([seeds[seed] for seed in sorted(seeds)]) for seeds in settings.values()], metric)
        for settings in sources.values()
    ]
    wanted = _conditions(baseline, sections)
    for section in sections:
        _add_intransigence(section)
        _add_differences(section, metric, wanted)
    return Comparison(metric, sections, skipped)


def compare_folders(places: Iterable[Path], metric: str = "average", baseline: Sequence[str] = ()) -> Comparison:
    return compare(map(stored.read, stored.find(places)), metric, baseline)


def varying(groups: Sequence[Group]) -> list[str]:
    """A key that only one method has, and that never changes, says no more than the method's name does."""
    values: dict[str, set[str]] = {}
    for group in groups:
        for key, value in group.setting.items():
            values.setdefault(key, set()).add(repr(value))
    keys = [key for key, found in values.items() if len(found) > 1]
    keys = [key for key in keys if not (key.endswith("._target_") and key.partition(".")[0] in keys)]
    told_apart = {_text(group.shown(keys)) for group in groups}
    if len(told_apart) < len(groups):  # by a key that only some have: one added with +, or by a later release
        keys += [key for key in values if key not in keys and any(key not in group.setting for group in groups)]
    sections = list(dict.fromkeys(["method", *(key.partition(".")[0] for key in keys)]))
    return sorted(keys, key=lambda key: (sections.index(key.partition(".")[0]), key))


def _text(values: Mapping[str, Any]) -> str:
    return json.dumps(values, sort_keys=True, default=str)


def _group(runs: list[Run]) -> Group:
    results, group = [run.result for run in runs], Group(runs)
    for name in SCORES:
        group.metrics[name] = Estimate.of([result["metrics"].get(name) for result in results])
        group.validation[name] = Estimate.of([result["validation"]["metrics"].get(name) for result in results])
    group.metrics["intransigence"] = Estimate.of([None] * len(runs))
    for name in COSTS:
        group.metrics[name] = Estimate.of([result.get("cost", {}).get(name) for result in results])
    steps = [result["steps"] for result in results]
    group.metrics["skipped_share"] = Estimate.of([s["skipped"] / max(1, s["skipped"] + s["taken"]) for s in steps])
    return group


def _section(groups: list[Group], metric: str) -> Section:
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
        return sum(group.setting[key] != other.setting[key] for key in group.shown(keys) if key in other.setting)

    alike = [c for c in candidates if c.setting.get("benchmark.scenario") == group.setting.get("benchmark.scenario")]
    return min(alike, key=distance, default=None)


def _add_intransigence(section: Section) -> None:
    """The mean over tasks of joint training's score less the score when the task had just been learned."""
    joint = [group for group in section.groups if group.setting.get("method") == "joint"]
    sign = 1 if section.result["higher_is_better"] else -1
    for group in section.groups:
        if group in joint or (reference := _nearest(group, joint, section.keys)) is None:
            continue
        values: list[Score] = []
        for run in group.runs:
            same_seed = [other for other in reference.runs if other.seed == run.seed]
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
            ours, theirs = (
                {
                    run.seed: value
                    for run, value in zip(g.runs, g.metrics[metric].values, strict=True)
                    if value is not None
                }
                for g in (group, baseline)
            )
            seeds = [seed for seed in ours if seed in theirs]
            group.difference = Difference(baseline, seeds, Estimate.of([ours[seed] - theirs[seed] for seed in seeds]))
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
        "runs": [str(run.folder) for run in group.runs],
        "warnings": group.warnings,
        "metrics": {name: vars(estimate) for name, estimate in group.metrics.items()},
        "validation": {name: vars(estimate) for name, estimate in group.validation.items()},
    }
    if (difference := group.difference) is None:
        return described | {"difference": None}
    tests = {"p": difference.estimate.p_value(), "p_holm": difference.p_holm, "verdict": difference.verdict}
    against = {"baseline": difference.baseline.rank, "seeds": difference.seeds}
    return described | {"difference": against | vars(difference.estimate) | tests}
