"""The base class for someone's own Lightning module."""

from abc import ABC
from collections.abc import Iterator

from torch import Tensor
from torch.utils._pytree import tree_leaves

from perdure.lightning.learner_base import LearnerBase
from perdure.lightning.learner_context import LearnerContext
from perdure.training.step import StepReport


class Learner(LearnerBase, ABC):
    """A Lightning module that methods, growth and the guard can work with.

    A subclass sets `network`, implements `log_likelihoods`, and returns `total_loss(…)` from `training_step`.

    Attributes:
        network: The model.
        task_name: The task under way. If it is left empty, the tasks are called "task 1", "task 2" and so on.
    """

    def __init__(self) -> None:
        super().__init__()
        self.task_name = ""
        # A private name, as a subclass may well have a `context` of its own.
        self._perdure_context = LearnerContext(self)

    @property
    def step(self) -> StepReport:
        """The step under way, or the last one: its `task_loss`, its `mean_terms`, and whether it was `skipped`."""
        return self._perdure_context.step

    def task_batches(self, max_rows: int | None = None) -> Iterator[object]:
        """This rank's share of one pass over the task. By default, over its training loader.

        Args:
            max_rows: Stop after the batch that reaches this many rows.
        """
        rows = 0
        for given in self._perdure_context.loader():
            # As Lightning does before a training step, with the hooks of the module or of its data module.
            batch = self._apply_batch_transfer_handler(self._on_before_batch_transfer(given))
            yield batch
            rows += len(tree_leaves(batch)[0]) if max_rows else 0
            if max_rows and rows >= max_rows:
                return

    def total_loss(self, task_loss: Tensor, examples: int, weight: float = 1.0) -> Tensor:
        """The loss to return from `training_step`: the task's, and the terms that have been added.

        Args:
            task_loss: The batch's mean loss.
            examples: How many rows the batch has.
            weight: What `task_loss` is multiplied by, where the batches of a step are unequal.
        """
        context = self._perdure_context
        context.engine.continue_step(self.global_step)
        total = context.engine.total_loss(task_loss, examples, weight)
        context.end_training_pass()
        return total
