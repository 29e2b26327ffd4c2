"""`objective=supervised`: learn each row's target."""

from dataclasses import dataclass

from torch import Tensor

from perdure.data.rows import Batch
from perdure.objectives.context import ObjectiveContext
from perdure.objectives.objective import Objective


@dataclass
class Supervised(Objective):
    """The cross-entropy of a row's label or of its response's tokens, or the mean squared error of its numbers."""

    def loss(self, context: ObjectiveContext, batch: Batch) -> Tensor:
        if (chunked := context.chunked_cross_entropy(batch)) is not None:
            return chunked
        return context.task_kind.losses(context.outputs(batch), batch.targets)
