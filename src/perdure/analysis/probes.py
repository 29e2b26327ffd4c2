"""Probes, the sets that a run scores and never trains on: when two are the same, and their scores over seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perdure.analysis.statistics import Estimate
from perdure.metrics.summary import Score, probe_changes


@dataclass(frozen=True)
class Probe:
    """What identifies a probe. It is equal for two runs only if their scores on it measure the same thing."""

    name: str
    metric: str
    higher_is_better: bool
    rows: int
    fingerprint: str


@dataclass
class ProbeScores:
    """One probe's scores over the seeds of a setting."""

    untrained: Estimate
    after: list[Estimate]  # each task
    change: Estimate  # signed so that negative is worse

    @property
    def final(self) -> Estimate:
        return self.after[-1]


def curves(result: Mapping[str, Any]) -> dict[Probe, list[Score]]:
    """For each probe that a run's result records, its score before training and then after each finished task."""
    if not (stored := result.get("probes")):
        return {}
    fields = (stored[key] for key in ("names", "metrics", "higher_is_better", "rows", "fingerprints"))
    columns = zip(stored["untrained"], *stored["matrix"], strict=True)
    return {Probe(*values): list(column) for column, *values in zip(columns, *fields, strict=True)}


def pool(results: Sequence[Mapping[str, Any]]) -> dict[Probe, ProbeScores]:
    """The scores of finished runs, matched by probe and not by position. Empty unless all have the same probes."""
    scores = [curves(result) for result in results]
    if not scores[0] or any(other.keys() != scores[0].keys() for other in scores):
        return {}
    changes = [dict(zip(curves(result), probe_changes(result["probes"]), strict=True)) for result in results]
    pooled = {}
    for probe in scores[0]:
        untrained, *after = (Estimate.of(seeds) for seeds in zip(*(run[probe] for run in scores), strict=True))
        pooled[probe] = ProbeScores(untrained, after, Estimate.of([run[probe] for run in changes]))
    return pooled
