"""`method.strength=auto`: short trials at a task's start, after each of which the run is as it was before."""

import math
from collections.abc import Callable
from contextlib import suppress

from perdure.method_api.combined import members_of
from perdure.settings.schema import defaults
from perdure.state.run_state import RunState
from perdure.system.processes import StopRequest
from perdure.system.warning_log import warn
from perdure.trials.strength_search import TRIAL_BUDGET, TRIAL_LENGTH, StrengthSearch, Trial
from perdure.trials.trial_fit import TrialStopped, trial


class StrengthTrials:
    """A trial takes the task's first steps, with the whole schedule squeezed into them and without growth.

    It sees the task's training and validation rows and what the method keeps, and nothing else.
    """

    def __init__(self, run: RunState, key: str, stop: StopRequest) -> None:
        """`key` is that of the method whose strength is wanted: "method", or a member's such as "method.lwf"."""
        self._run, self._key, self._stop = run, key, stop
        self._method = members_of(run.config.method)[key]
        member = key.partition(".")[2]
        self._term = f"{member}/penalty" if member else "penalty"

    def set_strength(self, after_trial: Callable[[], None]) -> None:
        """Give the method its strength for the task under way. `after_trial` may save the run, or end it."""
        context, records = self._run.context, self._run.recorder.record.strength_searches
        if context.task_name not in records:
            if not context.budget or (not context.task_index and "strength" in self._method.after_first_task):
                return
            steps = min(max(2, round(TRIAL_LENGTH * context.budget)), context.budget)  # a penalty starts at zero
            chance = context.scorer.chance_loss(context.stage.views)
            search = StrengthSearch(context.validation_loss(), steps, not context.task_index, chance_loss=chance)
            records[context.task_name] = search.state_dict()
        *earlier, search = map(StrengthSearch.from_state_dict, records.values())
        if not search.ended:
            self._search(search, earlier, after_trial)
        self._method.set_strength(search.strength or 0.0)

    def _search(self, search: StrengthSearch, earlier: list[StrengthSearch], after_trial: Callable[[], None]) -> None:
        context, recorder = self._run.context, self._run.recorder
        spent = sum(one.steps * len(one.trials) for one in earlier)
        affordable = int((TRIAL_BUDGET * (recorder.record.step + context.budget) - spent) / search.steps)
        default = defaults(type(self._method)).get("strength") or 1.0
        while (strength := search.next_strength(earlier, default, affordable)) is not None:
            with suppress(TrialStopped):  # `after_trial` then ends the run
                search.trials.append(self._try(strength, search.steps))
                recorder.record.strength_searches[context.task_name] = search.state_dict()
            after_trial()
        recorder.record.strength_searches[context.task_name] = search.state_dict()
        if search.strength is not None:
            recorder.display.say(f"{recorder.title()}  {self._key}.strength={search.strength:g}")
            if search.estimate is None:
                warn(
                    f"{self._key}.strength=auto found nothing on '%s': in a trial of {search.steps} steps, its "
                    "validation loss did not fall or the penalty stayed zero. "
                    f"It has a guessed strength of {search.strength:g}.",
                    context.task_name,
                )

    def _try(self, strength: float, steps: int) -> Trial:
        self._method.set_strength(strength)
        with trial(self._run, self._stop, f"trial of strength {round(strength, 10):g}") as fit:
            if not fit.take(steps):
                return Trial(strength, None, None)
            return Trial(strength, _finite(self._run.context.validation_loss()), _finite(fit.penalties.get(self._term)))


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
