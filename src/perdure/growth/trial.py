"""`growth.trial`: whether a growth has paid, from two fits on the same batches, one with it and one without."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

#: The gain must be this many times the standard error that the choice of validation rows gives it.
STANDARD_ERRORS = 2.0


@dataclass
class TrialOutcome:
    """Where one of the two fits ended."""

    #: Each validation row's share of the validation loss, which is their sum.
    shares: np.ndarray
    #: The method's penalty, times its strength. It stands for the earlier tasks, whose rows a trial must not see.
    penalty: float

    @property
    def objective(self) -> float:
        return float(self.shares.sum()) + self.penalty


@dataclass
class TrialVerdict:
    outcomes: tuple[TrialOutcome | None, TrialOutcome | None]
    gain: float | None
    needed: float

    @property
    def pays(self) -> bool:
        return self.gain is not None and self.gain > self.needed

    def record(self) -> dict[str, Any]:
        return {
            "validation_loss": [one and float(one.shares.sum()) for one in self.outcomes],
            "penalty": [one and one.penalty for one in self.outcomes],
            "gain": self.gain,
            "needed": self.needed,
        }


def verdict(without: TrialOutcome | None, grown: TrialOutcome | None, min_gain: float) -> TrialVerdict:
    """Judge a growth by its two fits. An outcome is None if its fit diverged, which counts as no gain."""
    without, grown = (one if one and math.isfinite(one.objective) else None for one in (without, grown))
    if without is None or grown is None:
        return TrialVerdict((without, grown), None, min_gain)
    differences = without.shares - grown.shares
    error = math.sqrt(len(differences) * differences.var(ddof=1)) if len(differences) > 1 else 0.0
    return TrialVerdict((without, grown), without.objective - grown.objective, max(min_gain, STANDARD_ERRORS * error))
