"""The `guard` config group: the step guard as a Lightning callback."""

from dataclasses import dataclass

from torch import nn

from perdure.lightning.step_callback import StepCallback
from perdure.training.context import Context
from perdure.training.guard import StepGuard, Verdict, gradient_norm


class GuardCallback(StepCallback):
    """Leaves a verdict on every step in `context.step`."""

    def start_task(self, chance_loss: float = 0.0) -> None:
        """A new task begins, on which a model that knows nothing has this loss."""


@dataclass(eq=False)
class Guard(StepGuard, GuardCallback):
    """Clips the whole gradient, penalty included, and skips steps with an exploded loss or gradient.

    Args:
        max_grad_norm: The norm that the gradient is clipped to. None for no clipping.
        max_loss: A step whose task loss is higher is skipped. By default the limit is found from the first steps.
        max_above_chance: Sets that limit to the chance-level loss plus this.
        max_consecutive_skips: This many skips in a row raise `RunError`.
    """

    def transform_gradients(self, context: Context) -> None:
        # Gradients are already averaged over the ranks and so is the loss, so all ranks decide alike.
        context.step.verdict = self.review(_optimised(context), *context.step.task_loss)

    def after_step(self, context: Context) -> None:
        self.raise_if_stuck()


@dataclass(eq=False)
class NoGuard(GuardCallback):
    """Only reports the gradient's norm."""

    def transform_gradients(self, context: Context) -> None:
        context.step.verdict = Verdict(float(gradient_norm(_optimised(context))))


def _optimised(context: Context) -> list[nn.Parameter]:
    return [parameter for group in context.optimizer.param_groups for parameter in group["params"]]
