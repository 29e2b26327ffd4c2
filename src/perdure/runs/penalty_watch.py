"""Noticing a penalty that protects nothing."""

from perdure.settings.combinations import member_key
from perdure.system.warning_log import warn
from perdure.training.context import Context
from perdure.training.loop import StepParticipant
from perdure.training.run_context import RunContext

# A penalty is zero at its anchor, and a warm-up may not leave that in its first step.
_FEWEST_STEPS, _ENOUGH_STEPS = 3, 20


class PenaltyWatch(StepParticipant):
    """Warns of a penalty that stays at zero on a later task: the run is then fine-tuning under another name."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._steps = context, 0
        self._zero: set[str] | None = None  # the penalties that have been zero at every step so far

    def after_step(self, context: Context) -> None:
        if self._zero == set() or context.step.skipped or not context.task_index:
            return
        zero = {name for name, value in context.step.penalties.items() if value == 0}
        self._zero, self._steps = zero if self._zero is None else zero & self._zero, self._steps + 1
        if self._steps >= (_FEWEST_STEPS if context.task_step == self._context.budget else _ENOUGH_STEPS):
            for name in sorted(self._zero):
                warn(
                    "The penalty is identically zero on '%s', so it protects no earlier task. Check %s.strength.",
                    *(context.task_name, member_key(name.rpartition("/")[0])),
                )
            self._zero = set()
