"""Finding the temperature at which a classifier expects as many errors as it makes (Clarté et al. 2023).

The temperature of least log loss is raised by a few mislabelled rows, and then leaves all others underconfident.
"""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from perdure.heads.fitted import NEVER

#: The temperatures that are tried, as the `lead` that the logits have at each of them.
_LOG_LEADS = np.linspace(math.log(2**-2), math.log(2**10), 25)
#: Closed-form heads on CLINC150's validation rows are calibrated at 12 to 25, whatever their scale.
USUAL_LEAD = 14.0


def lead_of(logits: Tensor) -> float:
    """The scale of a head: how far its highest logit lies above the others, on average, at the class means.

    `logits` is [classes, outputs]. A closed-form head's scale changes severalfold as classes and rows arrive, but the
    lead at which it is calibrated hardly does.
    """
    live = logits[:, logits[0] > NEVER / 2].double()
    if live.shape[1] < 2:
        return 1.0
    return max(float((live.amax(1) - live.mean(1)).mean()) * live.shape[1] / (live.shape[1] - 1), 1e-6)


@dataclass
class ErrorCounts:
    """Sums over held-out rows, which can be added up over tasks whose rows are gone."""

    answers: float = 0.0
    errors: float = 0.0
    #: Σ (1 − the answer's probability), at each of the temperatures that are tried.
    expected: Tensor = field(default_factory=lambda: torch.zeros(len(_LOG_LEADS), dtype=torch.float64))

    @classmethod
    def of(cls, logits: Tensor, targets: Tensor, lead: float) -> Self:
        """`logits` is [rows, outputs], and `targets` is each row's class.

        With several labels for a row, `targets` is shaped like `logits`, and each 0 or 1 in it counts as an answer.
        """
        factors = (np.exp(_LOG_LEADS) / lead).tolist()
        if targets.dim() == 2:
            asked = (targets >= 0) & (logits > NEVER / 2)
            logits, targets = logits[asked], targets[asked]
            wrong = (logits > 0) != targets.bool()
            doubts = [(-factor * logits.abs()).sigmoid().sum() for factor in factors]
        else:
            wrong, behind = logits.argmax(1) != targets, logits - logits.amax(1, keepdim=True)
            # Without the floor, exp is slow on numbers that underflow.
            doubts = [(1 - 1 / (factor * behind).clamp_min(-60).exp().sum(1)).sum() for factor in factors]
        return cls(len(wrong), float(wrong.sum()), torch.stack(doubts).double())

    def plus(self, other: "ErrorCounts") -> "ErrorCounts":
        return ErrorCounts(self.answers + other.answers, self.errors + other.errors, self.expected + other.expected)

    def at_most(self, answers: float) -> "ErrorCounts":
        """Scaled down to the weight of so many answers, so that newer ones count."""
        share = min(1.0, answers / max(self.answers, 1))
        return ErrorCounts(self.answers * share, self.errors * share, self.expected * share)

    def temperature(self, lead: float) -> float:
        """For a head of this `lead`. Half an error is added (Jeffreys), as a few right answers prove no certainty."""
        wanted = self.answers * (self.errors + 0.5) / (self.answers + 1)
        falling = self.expected.clamp_min(1e-12).log().numpy()
        return lead / math.exp(np.interp(-math.log(wanted), -falling, _LOG_LEADS))
