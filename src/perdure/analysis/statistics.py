"""Intervals and tests over seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean

from perdure.metrics import Score

LEVEL = 0.95


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% t-interval, which one value does not have. No mean either if any value is missing."""

    values: Sequence[Score]
    mean: Score = None
    low: Score = None
    high: Score = None
    sd: Score = None

    @classmethod
    def of(cls, values: Sequence[Score]) -> "Estimate":
        known = [value for value in values if value is not None]
        if not known or len(known) < len(values):
            return cls(values)
        mean, n = fmean(known), len(known)
        if n == 1:
            return cls(values, mean)
        sd = math.sqrt(math.fsum((value - mean) ** 2 for value in known) / (n - 1))
        margin = _t_quantile(n - 1) * sd / math.sqrt(n)
        return cls(values, mean, mean - margin, mean + margin, sd)

    def p_value(self) -> float | None:
        """Two-sided, that the true mean is 0: for differences by seed, the paired t-test. None without a spread."""
        if self.mean is None or self.sd is None or self.sd < 1e-12:
            return None
        from scipy.special import stdtr  # scipy.stats takes a second to import

        n = len(self.values)
        return float(2 * stdtr(n - 1, -abs(self.mean) * math.sqrt(n) / self.sd))


@cache
def _t_quantile(degrees: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees, (1 + LEVEL) / 2))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them is held at the level (Holm 1979)."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for place, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, (len(p_values) - place) * p_values[index]))
        adjusted[index] = highest
    return adjusted
