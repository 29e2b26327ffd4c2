"""What a run does when a growth is due: choose it, and then grow or rest."""

import math

from torch import Tensor

from perdure.growth.callback import GrowthStep, PlateauGrowth
from perdure.recording.growth_record import Event, GrowthRecord
from perdure.state.run_state import RunState
from perdure.system.processes import StopRequest
from perdure.trials.growth_trials import GrowthTrials, enlarge
from perdure.trials.spare_ranks import new_loan
from perdure.trials.trial_fit import TrialStopped


class PendingGrowth:
    def __init__(self, run: RunState, growth: PlateauGrowth, stop: StopRequest) -> None:
        self._run, self._growth, self._trials = run, growth, GrowthTrials(run, growth, stop)
        self._context, self._network = run.context, run.network
        self._step, self._record = run.context.cursor.step, GrowthRecord(run.recorder)
        self._event: Event = {"task": run.context.task_name, "step": run.recorder.record.step}
        self._event |= {"task_step": self._step, "kind": growth.kind}

    def settle(self) -> None:
        try:
            step = self._trials.choose() if self._growth.has_trials else self._growth.usual_step(self._network)
        except TrialStopped:  # the growth stays pending
            return
        if self._trials.judged:
            self._event["trial"] = self._trials.record()
        if step is None:
            self._rest()
        else:
            self._grow(step)

    def _note_step(self, step: GrowthStep) -> None:
        self._event |= {"amount": step.amount} | ({"places": [step.place]} if step.place else {})

    def _goes_back(self) -> bool:
        """Whether it starts from the task's best weights, which a stream does not have."""
        return self._growth.timing.goes_back

    def _grow(self, step: GrowthStep) -> None:
        """Steps that are rolled back stay spent."""
        run, context, growth, goes_back = self._run, self._context, self._growth, self._goes_back()
        self._note_step(step)
        self._event["steps_rolled_back"] = run.roll_back() if goes_back else 0
        loss_before = context.validation_loss() if goes_back and run.best.state is None else run.best.loss
        loan = new_loan(run, self._trials.first_loss, self._event) if growth.lends else None
        self._enlarge(step)
        if goes_back:
            context.cursor.schedule_start = context.cursor.step
        if math.isfinite(loss_before):  # the best weights so far are of the smaller model
            run.best.loss = context.validation_loss()
            run.best.retake()
        self._event["validation_loss"] = [one if math.isfinite(one) else None for one in (loss_before, run.best.loss)]
        if loan:
            run.loan = loan
            self._record.loan_began(self._event)
        else:
            self._record.kept(self._event, growth.timing.moment)

    def _enlarge(self, step: GrowthStep) -> None:
        run, parameters = self._run, self._network.named_parameters
        outputs, names = self._outputs(), {name for name, _ in parameters()}
        enlarge(run, self._growth, step)
        self._growth.count_growth()
        run.frozen_growth.note(name for name, weight in parameters() if weight.requires_grad and name not in names)
        self._event["output_change"] = float((self._outputs() - outputs).abs().nan_to_num().max())

    def _outputs(self) -> Tensor:
        """On one batch, which a growth must leave as they are."""
        return self._context.scorer.probe(self._context.view)

    def _rest(self) -> None:
        """For as many steps as the task has had, so that a long task wastes few trials and can still grow late."""
        self._growth.rest(until=2 * self._step)
        if self._context.settings.open_ended:
            self._context.cursor.end = self._step
        if self._trials.judged:
            self._note_step(self._trials.judged)
            self._record.declined(self._event, self._growth.timing.moment)
