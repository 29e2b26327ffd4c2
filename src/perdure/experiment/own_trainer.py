"""One task of the task loop, for someone's own Lightning module, loaders and Trainer."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Callback, LightningModule, Trainer

from perdure.experiment.growing import grow
from perdure.growth.callback import Growth
from perdure.methods.base import Method
from perdure.training import state
from perdure.training.guard_callback import GuardCallback
from perdure.training.protocol import Learner
from perdure.training.tensor_tree import snapshot
from perdure.training.validation import KeepBest
from perdure.warning_log import warn

#: What a method may ask of a run's task loop, and what becomes of that here.
_ONLY_IN_A_RUN = {
    "rehearsal": "keeps no replay buffer, so nothing is rehearsed. Mix earlier rows into your loader",
    "stage": "trains on the one loader that it is given. Put all tasks into that",
    "serving": "scores nothing. Enter method.serving(learner, task) when you do",
}
_prepared: WeakKeyDictionary[Learner, list[Method]] = WeakKeyDictionary()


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

    `trainer` is called with `max_steps` and `callbacks` for every fit, as a finished Trainer takes no more steps.
    The callbacks that a `functools.partial` of Trainer holds run too, after these. Before each growth the best
    weights come back, with their moments and the method's state.
    """
    if growth is not None and validation is None:
        raise ValueError("Growth watches the validation loss, so it needs a validation loader.")
    method, network, moments = method or Method(), learner.network, _Moments()
    _prepare(method, learner)
    method.on_task_start(learner)
    frozen = state.frozen_names(network)

    def weights() -> dict[str, Any]:
        return state.trained_weights(network, frozen)

    def capture() -> dict[str, Any]:
        found = state.moments(network, learner.trainer.optimizers[0])
        return {"weights": weights(), "moments": found, "method": method.state_dict()}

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
        fit = _new_trainer(trainer, steps, callbacks)
        fit.fit(learner, train, validation)
        steps -= fit.global_step
        if growth is None or not growth.pending:
            break
        kept = best.state or snapshot(capture())
        state.load_weights(weights(), kept["weights"])
        method.load_state_dict(snapshot(kept["method"]))
        method.move_to(learner.device)
        moments.stored, grown = grow(learner, growth, method, kept["moments"]), grown + 1
        best.state = snapshot({"weights": weights(), "moments": moments.stored, "method": method.state_dict()})
    method.on_task_end(learner)
    return grown


def _prepare(method: Method, learner: Learner) -> None:
    """Once for each learner, as in a run."""
    if not any(known is method for known in _prepared.setdefault(learner, [])):
        _prepared[learner].append(method)
        method.prepare(learner.network)
        for hook, consequence in _ONLY_IN_A_RUN.items():
            if getattr(type(method), hook) is not getattr(Method, hook):
                warn(f"{type(method).__name__}.{hook} has no effect: fit_task {consequence}, or use perdure.run.")
    method.check(learner.network)


def _new_trainer(make: Callable[..., Trainer], steps: int, ours: list[Callback]) -> Trainer:
    preset = getattr(make, "keywords", {})  # which the arguments given here would replace
    if "max_steps" in preset:
        warn("The Trainer's own max_steps has no effect: fit_task trains for its `steps`.")
    theirs = preset.get("callbacks") or []
    theirs = theirs if isinstance(theirs, list | tuple) else [theirs]
    trainer = make(max_steps=steps, callbacks=[*ours, *_not_among(theirs, ours)])
    attached = vars(trainer)["callbacks"]
    attached[:0] = _not_among(ours, attached)  # a function of the user's may have passed only its own
    return trainer


def _not_among(callbacks: Any, others: list[Callback]) -> list[Callback]:
    return [callback for callback in callbacks if not any(callback is other for other in others)]


class _Moments(Callback):
    """Hands the last fit's moments to the optimiser that the module has just made."""

    def __init__(self) -> None:
        self.stored: state.Moments = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Learner)
        if self.stored:
            state.load_moments(pl_module.network, trainer.optimizers[0], self.stored)
