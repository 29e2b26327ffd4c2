"""A `telemetry` event at each validation, for a model that has something to say about itself."""

from perdure.recording.recorder import Recorder
from perdure.training.context import Context
from perdure.training.loop import StepParticipant
from perdure.training.run_context import RunContext


class Telemetry(StepParticipant):
    """Its sums are kept in the record, so that an epoch is whole even if the run was resumed within it."""

    def __init__(self, recorder: Recorder, run: RunContext) -> None:
        self._recorder, self._run = recorder, run

    def after_step(self, context: Context) -> None:
        verdict, sums = context.step.verdict, self._recorder.record.epoch
        assert verdict is not None
        step = {
            "taken": not verdict.skipped,
            "skipped": bool(verdict.skipped),
            "clipped": verdict.clipped,
            "loss": 0 if verdict.skipped else context.step.task_loss[0],
            "tokens": self._run.pool.terms(self._run.step_rows(self._run.cursor.step - 1)),
        }
        sums |= {name: sums.get(name, 0) + value for name, value in step.items()}

    def on_validation_loss(self, context: Context, loss: float, steps_left: float) -> None:
        recorder, run = self._recorder, self._run
        run.scorer.probe(run.view)  # routing is reported for this batch, the same one every time
        recorder.tick()
        sums, now = recorder.record.epoch, recorder.record.seconds["train"]
        recorder.event(
            "telemetry",
            **run.network.telemetry(),
            loss=sums["loss"] / sums["taken"] if sums["taken"] else None,
            **{name: sums[name] for name in ("taken", "clipped", "skipped")},
            tokens_per_second=round(sums["tokens"] / (now - sums.get("began", 0))),
        )
        recorder.record.epoch = {"began": now}
