"""Serving a method that overrides Lightning's hooks, where there is no Trainer to call them."""

from types import SimpleNamespace
from typing import Any, cast

from lightning.pytorch import Callback, Trainer

from perdure.lightning.learner import Learner
from perdure.method_api.method import Method
from perdure.method_api.needs import warn_of_idle_hooks
from perdure.system.errors import UnmetNeed
from perdure.training.context import Context
from perdure.training.loop import StepParticipant
from perdure.training.step import Term

STEP_HOOKS = ("on_train_batch_start", "on_after_backward", "on_before_optimizer_step", "on_train_batch_end")


class _StandInTrainer(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnmetNeed(f"The method reads trainer.{name}, and online learning has no Trainer. Use its context.")


class LightningHooks(StepParticipant):
    def __init__(self, method: Method, learner: Learner) -> None:
        self._method, self._learner = method, learner
        one_device = {"is_global_zero": True, "global_rank": 0, "local_rank": 0, "world_size": 1}
        self._trainer: Any = _StandInTrainer(global_step=0, current_epoch=0, should_stop=False, **one_device)
        self._trainer.lightning_module, learner.trainer = learner, cast(Trainer, self._trainer)
        idle = [
            hook for hook in vars(Callback) if hook.startswith("on_") and hook not in (*STEP_HOOKS, "on_train_start")
        ]
        warn_of_idle_hooks(method, idle, "online learning")

    def start(self, context: Context) -> None:
        """As at the start of a fit: whenever there is a new optimiser."""
        self._trainer.optimizers = [context.optimizer]
        self._method.on_train_start(self._trainer, self._learner)

    def loss_terms(self, context: Context, batch: object) -> dict[str, Term]:
        self._batch, self._trainer.global_step = batch, context.task_step
        self._method.on_train_batch_start(self._trainer, self._learner, batch, 0)
        return {}

    def transform_gradients(self, context: Context) -> None:
        self._method.on_after_backward(self._trainer, self._learner)
        self._method.on_before_optimizer_step(self._trainer, self._learner, context.optimizer)

    def after_step(self, context: Context) -> None:
        self._trainer.global_step += 1
        self._method.on_train_batch_end(self._trainer, self._learner, None, self._batch, 0)
