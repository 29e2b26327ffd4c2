"""The rival of `method.strength=auto` that measured worse: EWC++ whose λ is steered to hold the drift at a budget."""

import math
from dataclasses import dataclass

from perdure.callbacks import EWCPlusPlus


@dataclass(eq=False)
class Steered(EWCPlusPlus):
    """The unweighted penalty estimates in nats how far the earlier tasks' outputs have moved. Each step multiplies λ by
    (that / budget) to the power `rate`, and by no more than a third either way.
    """

    budget: float = 0.01
    rate: float = 0.1

    def after_step(self, context):
        super().after_step(context)
        if drift := context.step.mean_terms["penalty"] / self.strength:
            self.strength *= math.exp(max(-0.3, min(0.3, self.rate * math.log(drift / self.budget))))
            self.strength = min(max(self.strength, 1e-3), 1e5)
            context.log("strength", self.strength)
