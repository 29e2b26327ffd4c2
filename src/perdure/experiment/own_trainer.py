"""One task of the task loop, for someone's own Lightning module, loaders and Trainer."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from perdure.growth.callback import Growth
from perdure.methods.base import Method
from perdure.training import state
from perdure.training.guard_callback import GuardCallback
from perdure.training.protocol import Learner
from perdure.training.tensor_tree import snapshot
from perdure.training.validation import KeepBest


def fit_task(
    learner: Learner,
    train: Any,
    validation: Any = None,
    *,
    steps: int,
    trainer: Callable[..., Trainer] = Trainer,
    method: Method | None = None,
    guard: GuardCallback | None = None,
    growth: Growth | None = None,
) -> int:
    """Train for `steps`, growing on each plateau, and then consolidate. Returns how often the network grew.

    `trainer` is called with `max_steps` and `callbacks` for every fit, as a finished Trainer takes no more
    steps. Before each growth the best weights come back, with their moments and the method's state.
    """
    if growth is not None and validation is None:
        raise ValueError("Growth watches the validation loss, so it needs a validation loader.")
    method, network, moments = method or Method(), learner.network, _Moments()
    method.check(network)
    method.on_task_start(learner)
    frozen = state.frozen_names(network)

    def capture() -> dict[str, Any]:
        return {
            "weights": state.trained_weights(network, frozen),
            "moments": state.moments(network, learner.trainer.optimizers[0]),
            "method": method.state_dict(),
        }

    best, grown = KeepBest(capture), 0
    callbacks: list[Callback] = [moments, method]
    if guard is not None:
        guard.start_task()
        callbacks.append(guard)
    if growth is not None:
        growth.check(network)
        growth.start_task()
        callbacks += [growth, best]
    while steps > 0:
        fit = trainer(max_steps=steps, callbacks=list(callbacks))
        fit.fit(learner, train, validation)
        steps -= fit.global_step
        if growth is None or not growth.pending:
            break
        kept = best.state or snapshot(capture())
        state.load_weights(state.trained_weights(network, frozen), kept["weights"])
        method.load_state_dict(snapshot(kept["method"]))
        growth.grow(network)
        moments.stored, grown = kept["moments"], grown + 1
        best.state = kept | {"weights": snapshot(state.trained_weights(network, frozen))}
    method.on_task_end(learner)
    return grown


class _Moments(Callback):
    """Hands the last fit's moments to the optimiser that the module has just made."""

    def __init__(self) -> None:
        self.stored: state.Moments = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Learner)
        if self.stored:
            state.load_moments(pl_module.network, trainer.optimizers[0], self.stored)
