"""`method.strength=auto` where the earlier tasks' validation rows are there: the strength with the best mean score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from perdure.trials.strength_search import MOST_TRIALS, NO_STRENGTH, StrengthSearch, Trial, pooled, rounded

_FACTOR = 3  # between one trial's strength and the next
_CONVINCING_ROWS = 1000  # with so many scored rows, a calibrated strength goes halfway down to the best trial's


@dataclass
class SearchByScore(StrengthSearch):
    """It walks up or down until the best trial has a worse one on each side, and takes the top of their parabola."""

    #: Longer than a trial that is judged by the new task, as forgetting takes time to show.
    trial_length: ClassVar[float] = 1 / 2
    budget: ClassVar[float] = 1.2
    judged_by: str = "all tasks"
    higher_is_better: bool = True
    scored_rows: int = 0  # in each trial

    def next_strength(self, earlier: Sequence[StrengthSearch], default: float, affordable: int) -> float | None:
        known = self._known(earlier)
        if not (known or self.trials):  # nothing says of what size the strength is, but an unprotected trial will
            return NO_STRENGTH
        first = pooled(known) if known else self._first_guess(default)
        tried = sorted((trial for trial in self.trials if trial.strength != NO_STRENGTH), key=lambda one: one.strength)
        untried, self.estimate = self._walk_to_the_best(tried, first)
        has_diverged = any(trial.score is None for trial in tried)
        if self.calibrated and self.estimate and self.estimate < first and len(tried) >= 3 and not has_diverged:
            untried, self.estimate = None, self._lowered_with_caution(first, self.estimate)
        # Fewer than three trials tell little. So a later task without the steps for them saves its own for the next.
        room = min(affordable, MOST_TRIALS) if any(search.trials for search in earlier) else max(affordable, 3)
        if untried is not None and room >= 3 and len(self.trials) < min(room, MOST_TRIALS):
            return rounded(untried)
        self.strength = rounded(pooled([*known, self.estimate]) if self.estimate else first)
        self.ended = True
        return None

    def _walk_to_the_best(self, tried: Sequence[Trial], first: float) -> tuple[float | None, float | None]:
        """The next strength, and the best estimate so far. `tried` is in the order of the strengths."""
        if len(tried) < 2:
            return first * _FACTOR ** len(tried), None
        scores = [self._merit(trial) for trial in tried]
        if max(scores) == -math.inf:  # all have diverged
            return tried[0].strength / _FACTOR, None
        best = max(range(len(tried)), key=lambda at: (scores[at], -abs(math.log(tried[at].strength / first))))
        strength = tried[best].strength
        if best in (0, len(tried) - 1):
            return strength * _FACTOR ** (1 if best else -1), strength
        below, above = scores[best] - scores[best - 1], scores[best] - scores[best + 1]
        if below + above == 0:
            return None, None
        if below + above == math.inf:
            return None, strength
        return None, strength * _FACTOR ** ((below - above) / (below + above) / 2)

    def _lowered_with_caution(self, first: float, estimate: float) -> float:
        """Trials favour a weak penalty: they are short, and cannot show what the tasks to come will make it forget.

        So from a calibrated strength, which is seldom far off, the search goes down by one factor at most, and by less
        the fewer rows have been scored.
        """
        trust = self.scored_rows / (self.scored_rows + _CONVINCING_ROWS)
        return first * max(estimate / first, 1 / _FACTOR) ** trust

    def _merit(self, trial: Trial) -> float:
        if trial.score is None:
            return -math.inf
        return trial.score if self.higher_is_better else -trial.score

    @property
    def failure(self) -> str:
        return "the strength made no difference to the validation scores, or training diverged"
