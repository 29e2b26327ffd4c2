"""The `guard` config group: the step guard as a Lightning callback."""

from dataclasses import dataclass

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from perdure.training.guard import StepGuard, Verdict, gradient_norm
from perdure.training.protocol import Learner, LearnerCallback, as_learner


class GuardCallback(LearnerCallback):
    """Leaves a verdict on every step in `learner.step`."""

    def start_task(self, chance_loss: float = 0.0) -> None:
        """A new task begins, on which a model that knows nothing has this loss."""


@dataclass(eq=False)
class Guard(StepGuard, GuardCallback):
    """Clips the whole gradient, penalty included, and skips steps with an exploded loss or gradient."""

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        # Gradients are already averaged over the ranks and so is the loss, so all ranks decide alike.
        step = as_learner(pl_module).step
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        step.verdict = self.review(parameters, *step.task_loss)

    def on_step_end(self, trainer: Trainer, learner: Learner) -> None:
        self.raise_if_stuck()


@dataclass(eq=False)
class NoGuard(GuardCallback):
    """Only reports the gradient's norm."""

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        as_learner(pl_module).step.verdict = Verdict(float(gradient_norm(parameters)))
