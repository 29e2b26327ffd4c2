"""A short fit from where a run stands, which logs nothing and saves nothing."""

from collections.abc import Sequence
from dataclasses import replace

from perdure.distributed import ranks
from perdure.state.run_state import RunState
from perdure.system import heartbeat
from perdure.system.processes import StopRequest
from perdure.training.context import Context
from perdure.training.guard import TooManySkips
from perdure.training.loop import StepParticipant


class TrialFit(StepParticipant):
    """Use it within `RunState.undone_afterwards`."""

    def __init__(self, run: RunState, stop: StopRequest, label: str) -> None:
        """`label` is what the progress line calls it."""
        self._run, self._stop, self._label = run, stop, label
        #: The method's terms at the first step, and at the last.
        self.first_terms: dict[str, float] = {}
        self.terms: dict[str, float] = {}
        #: Whether the guard gave up, and whether the run was told to stop meanwhile.
        self.diverged = self.stopped = False

    def take(self, steps: int, before_guard: Sequence[StepParticipant] = ()) -> None:
        """The task's next `steps` steps, with the whole schedule squeezed into them."""
        context = self._run.context
        start = context.cursor.step
        context.cursor = replace(context.cursor, schedule_start=start, end=start + steps)
        try:
            self._run.fit(callbacks=before_guard, observers=[self])
        except TooManySkips:
            self.diverged = True
        self.stopped = bool(ranks.largest([self._stop.signum])[0])

    def after_step(self, context: Context) -> None:
        heartbeat.beat()
        run, self.terms = self._run, context.step.mean_terms
        self.first_terms, cursor = self.first_terms or self.terms, run.context.cursor
        progress = f"step {cursor.step - cursor.schedule_start}/{run.context.budget - cursor.schedule_start}"
        run.recorder.display.busy(f"{run.recorder.title()}  {self._label}  {progress}")
        run.module.trainer.should_stop = bool(ranks.largest([self._stop.signum])[0])
