"""Short fits that choose whether, where and how much a model grows.

Each fit trains on the task's next batches, at a learning rate that falls to zero. So it ends near the loss at which
that model would level off. It is judged by its validation loss plus the method's penalty, and is then undone: a run
that never grows equals one without growth, to the bit.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from perdure.growth.callback import GrowthStep, PlateauGrowth
from perdure.growth.rank import size_of_a_rank, training_layers
from perdure.growth.trial import TrialOutcome, TrialVerdict, verdict
from perdure.growth.undoing import shape_restored
from perdure.state.learning_state import follow_growth
from perdure.state.run_state import RunState
from perdure.system.processes import StopRequest
from perdure.system.seeding import reseed
from perdure.training.run_context import RunContext
from perdure.training.schedules import Linear
from perdure.trials.trial_fit import TrialFit, trial

#: In steps. For a shorter task, looking ahead would cost as much as training.
SHORTEST_TASK = 32
#: The fit without growth takes this share of the task's steps, within these limits.
_SHARE_OF_STEPS, _FEWEST_STEPS, _MOST_STEPS = 0.3, 12, 400
#: Each round's fits take this share of the steps of the last. Any larger model learns a little faster at first, which
#: is no reason to grow. It can win with fewer steps only if the smaller one is levelling off.
_HANDICAP = 0.7
#: Where a loan of ranks would multiply the adapter's size by this much, learning faster is reason enough, as spare
#: ranks are given back. Both fits then take this share of the task's steps.
_LARGE_LOAN, _SHARE_BEFORE_A_LARGE_LOAN = 3.3, 0.1
#: In nats. A smaller gain is no reason to grow.
_LEAST_GAIN = 0.03
#: A task counts as solved at this share of the loss of guessing.
_SOLVED = 0.03
#: A fit is judged on this share of as many rows as the task trains on, within these limits.
_SHARE_OF_ROWS, _FEWEST_ROWS, _MOST_ROWS = 0.05, 128, 2048


def judged_rows(context: RunContext) -> int:
    """How many validation rows a decision on growth may read, so that deciding costs little beside training."""
    return min(max(round(_SHARE_OF_ROWS * context.budget * context.step_size), _FEWEST_ROWS), _MOST_ROWS)


def enlarge(run: RunState, growth: PlateauGrowth, step: GrowthStep) -> None:
    """Grow, with the method's state and the optimiser's moments. A trial draws the same random numbers as the run."""
    context = run.context
    moments = context.moments()
    reseed(context.seed, "growth", context.task_name, context.cursor.step)
    if change := growth.enlarge(run.network, step):
        moments = follow_growth(context, run.config.method, change, moments)
    context.new_optimizer(moments)


class GrowthTrials:
    """The trials of one decision. Every process must make the same calls.

    Attributes:
        judged: The step that was chosen, or else the best one that was declined. None if nothing was tried.
        first_loss: The validation loss before any training.
    """

    def __init__(self, run: RunState, growth: PlateauGrowth, stop: StopRequest) -> None:
        self._run, self._growth, self._stop, self._context = run, growth, stop, run.context
        self._steps_left = run.context.budget - run.context.cursor.step
        self._verdict: TrialVerdict | None = None
        self._steps_in_all = self._longest = 0
        self.judged: GrowthStep | None = None
        self.first_loss = math.inf

    def choose(self) -> GrowthStep | None:
        """None if the model is not to grow. Raises TrialStopped."""
        growth, network = self._growth, self._run.network
        if growth.timing.is_due_at_start and self._context.budget < SHORTEST_TASK:
            if not self._context.task_index:
                self._run.recorder.display.say(f"A task of fewer than {SHORTEST_TASK} steps is too short to grow in.")
            return None
        rounds = [fitting for own in growth.steps_to_try(network) if (fitting := growth.within_the_limit(network, own))]
        if not rounds:
            return None
        if not growth.may_be_declined and [len(steps) for steps in rounds] == [1]:
            return rounds[0][0]
        return self._best_of(rounds)

    def record(self) -> dict[str, Any]:
        steps = {"steps": self._longest, "steps_in_all": self._steps_in_all}
        return steps | (self._verdict.record() if self._verdict else {})

    def _best_of(self, rounds: Sequence[Sequence[GrowthStep]]) -> GrowthStep | None:
        """The best step of the last round that beats all before it."""
        is_large_loan = self._is_a_large_loan(rounds[-1][0])
        share, handicap = (_SHARE_BEFORE_A_LARGE_LOAN, 1.0) if is_large_loan else (_SHARE_OF_STEPS, _HANDICAP)
        steps = min(max(round(share * self._context.budget), _FEWEST_STEPS), _MOST_STEPS, self._steps_left)
        without = self._try_without(steps) if self._growth.may_be_declined else None
        chosen, to_beat, compare = None, without, partial(self._compare, is_large_loan=is_large_loan)
        for number, choices in enumerate(rounds, start=1):
            outcomes = {step: self._try_with(step, math.ceil(steps * handicap**number)) for step in choices}
            if is_large_loan and without:
                # Many new ranks make Adam's first steps large. The penalty for those would be gone in a longer fit.
                outcomes = {step: one.with_penalty_under(without.penalty) for step, one in outcomes.items()}
            best = min(outcomes, key=lambda step: outcomes[step].objective)
            pays = to_beat is None or compare(to_beat, outcomes[best]).pays
            if pays or chosen is None:
                self.judged, self._verdict = best, compare(without, outcomes[best]) if without else None
            if pays:
                chosen, to_beat = best, outcomes[best]
            elif best.place is None and not is_large_loan:  # another place may still pay, and a loan's fits are short
                break
        if chosen and without and to_beat and not is_large_loan and self._is_too_easy(to_beat):
            return None
        return chosen

    def _compare(self, smaller: TrialOutcome, larger: TrialOutcome, is_large_loan: bool) -> TrialVerdict:
        """A regression has no loss of guessing and no natural unit, so its first loss stands in for one."""
        chance = self._context.chance_loss()
        unit = 1.0 if chance or math.isinf(self.first_loss) else self.first_loss
        return verdict(smaller, larger, _LEAST_GAIN * unit, chance if chance and is_large_loan else math.inf)

    def _is_a_large_loan(self, step: GrowthStep) -> bool:
        if not self._growth.lends:
            return False
        layers = training_layers(self._run.network).values()
        size = sum(layer.rank * size_of_a_rank(layer) for layer in layers)
        return size + step.amount * sum(map(size_of_a_rank, layers)) >= _LARGE_LOAN * size

    def _is_too_easy(self, grown: TrialOutcome) -> bool:
        """A task that the larger model solves in so few steps may need only the rest of its steps, and no more room."""
        chance = self._context.chance_loss()
        if not grown.objective < _SOLVED * chance < math.inf:
            return False
        patient = self._try_without(min(self._steps_left, 4 * _MOST_STEPS))
        self._verdict = verdict(patient, grown, _SOLVED * chance)
        return not self._verdict.pays

    def _try_without(self, steps: int) -> TrialOutcome:
        """Or not training at all, if that is better: a model that knows its task is only set back by a restart."""
        with self._sandbox(f"trial without {self._growth.kind} growth") as fit:
            shares = self._context.validation_loss_shares(judged_rows(self._context))
            trained = self._outcome_of(fit, steps)
        self.first_loss = float(shares.sum())
        untrained = TrialOutcome(shares, sum(fit.first_penalties.values()))
        return min(trained, untrained, key=lambda one: one.objective)

    def _try_with(self, step: GrowthStep, steps: int) -> TrialOutcome:
        with self._sandbox(f"trial with {self._growth.kind} growth") as fit:
            enlarge(self._run, self._growth, step)
            return self._outcome_of(fit, steps)

    def _outcome_of(self, fit: TrialFit, steps: int) -> TrialOutcome:
        self._steps_in_all, self._longest = self._steps_in_all + steps, max(self._longest, steps)
        rows = judged_rows(self._context)  # before the fit shortens the budget
        if not fit.take(steps):
            return TrialOutcome.diverged()
        return TrialOutcome(self._context.validation_loss_shares(rows), sum(fit.penalties.values()))

    @contextmanager
    def _sandbox(self, label: str) -> Iterator[TrialFit]:
        with trial(self._run, self._stop, label) as fit, shape_restored(self._run.network):
            self._context.schedule = Linear(warmup=0.1)
            if self._growth.timing.goes_back:
                self._run.roll_back()
            yield fit
