"""Which differences between groups are real, and whether first place is decided."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from perdure.analysis.groups import Difference, Group, Section
from perdure.analysis.statistics import FEWEST_SEEDS, LEVEL, Estimate, PairedTests, holm
from perdure.metrics.summary import PROBE_METRICS, is_better_high

Pair = tuple[Group, Group]


def add_verdicts(section: Section, metric: str, baselines: Sequence[Group] | None) -> None:
    """Give each group its `difference` from the nearest of the `baselines`, or without any from the winner.

    A comparison that the ranking chose is as if all that it might have chosen had been made, so those count too.
    """
    groups, best = section.groups, section.groups[0]
    winners = list({group.scenario: group for group in reversed(groups)}.values())
    candidates, pairs = winners if baselines is None else baselines, list[Pair]()
    shown: list[tuple[Group, Difference]] = []
    for group in groups:
        if group not in candidates and (nearest := section.nearest(group, candidates)):
            group.difference = _difference(group, nearest[0], metric)
            shown.append((group, group.difference))
            pairs += [(group, other) for other in nearest]
    _add_holm([difference for _, difference in shown])
    rivals = (group for group in groups[1:] if group.scenario == best.scenario and section.can_rank(group))
    if runner_up := next(rivals, None):
        section.lead = _difference(best, runner_up, metric)
        shown.append((best, section.lead))
        pairs.append((best, runner_up))
    if baselines is None or section.is_ranked_as_tested:
        repeated = (group for group in groups if len(group.runs) > 1)
        pairs += [(one, other) for one, other in combinations(repeated, 2) if one.scenario == other.scenario]

    family = {frozenset(pair): pair for pair in pairs if _are_comparable(*pair, metric)}
    tests = PairedTests(_differences(list(family.values()), groups, metric), _are_shares(groups, metric))
    places = {key: place for place, key in enumerate(family)}
    adjusted, better_high = tests.adjusted(), is_better_high(metric, section.result["higher_is_better"])
    for group, difference in shown:
        if difference.comparable:
            place = places[frozenset((group, difference.baseline))]
            difference.p_adjusted = None if np.isnan(adjusted[place]) else float(adjusted[place])
            difference.verdict = _verdict(difference, better_high)
            if difference is section.lead and difference.verdict not in ("better", "worse"):
                section.seeds_to_settle = tests.more_seeds_for(place)


def _are_comparable(one: Group, other: Group, metric: str) -> bool:
    return metric not in PROBE_METRICS or bool(one.probes and one.probes.keys() == other.probes.keys())


def _are_shares(groups: Sequence[Group], metric: str) -> bool:
    """A reward is better high too, and may have any size."""
    scores = (score for group in groups for score in group.metrics[metric].values if score is not None)
    return all(group.is_a_share(metric) for group in groups) and all(abs(score) <= 1 for score in scores)


def _by_repetition(group: Group, metric: str) -> dict[Any, float]:
    values = zip(group.runs, group.metrics[metric].values, strict=True)
    return {run.repetition: value for run, value in values if value is not None}


def _difference(group: Group, baseline: Group, metric: str) -> Difference:
    if not _are_comparable(group, baseline, metric):
        verdict = "different probes" if group.has_probes or baseline.has_probes else "no probes"
        return Difference(baseline, [], Estimate.of([]), verdict=verdict, comparable=False)
    ours, theirs = _by_repetition(group, metric), _by_repetition(baseline, metric)
    if not (ours and theirs):
        return Difference(baseline, [], Estimate.of([]), verdict="not measured", comparable=False)
    common = [repetition for repetition in ours if repetition in theirs]
    return Difference(baseline, [seed for seed, *_ in common], Estimate.of([ours[one] - theirs[one] for one in common]))


def _differences(pairs: Sequence[Pair], groups: Sequence[Group], metric: str) -> np.ndarray:
    """[pairs, repetitions], with NaN where either group lacks one. `groups` are in the order of their ranks."""
    scores = [_by_repetition(group, metric) for group in groups]
    repetitions = dict.fromkeys(repetition for own in scores for repetition in own)
    table = np.array([[own.get(repetition, np.nan) for repetition in repetitions] for own in scores])
    return table[[one.rank - 1 for one, _ in pairs]] - table[[other.rank - 1 for _, other in pairs]]


def _add_holm(differences: Sequence[Difference]) -> None:
    tested = [(difference, p) for difference in differences if (p := difference.estimate.p_value()) is not None]
    for (difference, _), adjusted in zip(tested, holm([p for _, p in tested]), strict=True):
        difference.p_holm = adjusted


def _verdict(difference: Difference, better_high: bool) -> str:
    mean = difference.estimate.mean
    if mean is None:
        return "no seed in common"
    if len(difference.seeds) < FEWEST_SEEDS:
        return "too few seeds to tell"
    if difference.p_adjusted is None:
        return "no spread to test" if mean else "the same"
    if difference.p_adjusted >= 1 - LEVEL:
        return "cannot tell"
    return "better" if (mean > 0) == better_high else "worse"
