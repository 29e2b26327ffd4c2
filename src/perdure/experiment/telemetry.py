"""A `telemetry` event at each validation, for a model that has something to say about itself."""

from lightning.pytorch import Trainer

from perdure.experiment.recorder import Recorder
from perdure.training.module import TaskModule
from perdure.training.protocol import Learner
from perdure.training.validation import ValidationListener


class Telemetry(ValidationListener):
    """Its sums are kept in the record, so that an epoch is whole even if the run was resumed within it."""

    def __init__(self, recorder: Recorder, module: TaskModule) -> None:
        self._recorder, self._module = recorder, module

    def on_step_end(self, trainer: Trainer, learner: Learner) -> None:
        verdict, sums = learner.step.verdict, self._recorder.record.epoch
        assert verdict is not None
        step = {
            "taken": not verdict.skipped,
            "skipped": bool(verdict.skipped),
            "clipped": verdict.clipped,
            "loss": 0 if verdict.skipped else learner.step.task_loss[0],
            "tokens": self._module.pool.terms(self._module.plan.indices(self._module.cursor.step - 1)),
        }
        sums |= {name: sums.get(name, 0) + value for name, value in step.items()}

    def on_validation_loss(self, trainer: Trainer, loss: float, steps_left: float) -> None:
        recorder, module = self._recorder, self._module
        module.scorer.probe(module.view)  # routing is reported for this batch, the same one every time
        recorder.tick()
        sums, now = recorder.record.epoch, recorder.record.seconds["train"]
        recorder.event(
            "telemetry",
            **module.network.telemetry(),
            loss=sums["loss"] / sums["taken"] if sums["taken"] else None,
            **{name: sums[name] for name in ("taken", "clipped", "skipped")},
            tokens_per_second=round(sums["tokens"] / (now - sums.get("began", 0))),
        )
        recorder.record.epoch = {"began": now}
