"""The plateau detector, in plain Python."""

import math
from dataclasses import dataclass


@dataclass
class Plateau:
    """Fires after `patience` losses in a row that fail to beat the reference by more than `min_delta`.

    The reference moves only on such an improvement, so small gains add up until they count. After it fires,
    `cooldown` losses are not held against the model, which needs a while to settle.
    """

    patience: int
    min_delta: float
    cooldown: int = 0
    reference: float = math.inf
    waited: int = 0
    cooling: int = 0

    def observe(self, loss: float) -> bool:
        if loss < self.reference - self.min_delta:
            self.reference, self.waited = loss, 0
        elif not self.cooling:
            self.waited += 1
        self.cooling = max(0, self.cooling - 1)
        if self.waited < self.patience:
            return False
        self.waited, self.cooling = 0, self.cooldown
        return True
