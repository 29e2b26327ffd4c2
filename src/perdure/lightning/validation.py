"""The callbacks that listen to the validations during a task."""

import math
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from perdure.checkpointing.tensor_tree import snapshot
from perdure.distributed import ranks
from perdure.lightning.step_callback import StepCallback, context_of
from perdure.training.context import Context


class ValidationListener(StepCallback):
    """Told of each validation loss: by a run's loop, or under Lightning's own loop by the logged `val_loss`."""

    #: Whether it wants the fit to end.
    pending = False

    def on_validation_loss(self, context: Context, loss: float, steps_left: float) -> None:
        """Hear of a validation.

        Args:
            context: The model and the task.
            loss: The same on every rank.
            steps_left: In the task's budget.
        """

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        if "val_loss" not in trainer.callback_metrics:
            raise KeyError(f"{type(self).__name__} needs self.log('val_loss', …) in validation_step.")
        (summed,) = ranks.total([float(trainer.callback_metrics["val_loss"])])
        steps_left = trainer.max_steps - trainer.global_step if trainer.max_steps > 0 else math.inf
        self.on_validation_loss(context_of(pl_module), summed / ranks.count(), steps_left)
        trainer.should_stop |= self.pending


class KeepBest(ValidationListener):
    """Holds a copy of what `capture` returned at the lowest validation loss since `reset`."""

    def __init__(self, capture: Callable[[], dict[str, Any]]) -> None:
        self._capture = capture
        self.reset()

    def reset(self) -> None:
        self.loss = math.inf
        self.state: dict[str, Any] | None = None
        #: The validations since `state` was taken, none of which had a lower loss.
        self.waited = 0

    def retake(self) -> None:
        self.state, self.waited = snapshot(self._capture()), 0

    def on_validation_loss(self, context: Context, loss: float, steps_left: float) -> None:
        if loss < self.loss:
            self.loss = loss
            self.retake()
        else:
            self.waited += 1

    def state_dict(self) -> dict[str, Any]:
        return {"loss": self.loss, "state": self.state, "waited": self.waited}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loss, self.state = state_dict["loss"], state_dict["state"]
        self.waited = state_dict.get("waited", 0)
