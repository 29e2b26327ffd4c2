"""The `evaluation` config section, and scoring the tasks: after each one, and at intervals within it."""

from collections.abc import Callable
from dataclasses import dataclass

from perdure.errors import check_range
from perdure.metrics import Score
from perdure.plugins.method import Method
from perdure.tasks.sequence import TaskView
from perdure.training.context import Context
from perdure.training.module import TaskModule
from perdure.training.step import StepParticipant


@dataclass
class Evaluation:
    every_n_steps: int | None = None
    future_tasks: bool = True

    def __post_init__(self) -> None:
        check_range("evaluation.every_n_steps", self.every_n_steps, at_least=1)


def score(module: TaskModule, method: Method, view: TaskView | None) -> tuple[Score, Score]:
    """On the test rows and on the validation rows. None for a task that the model has no way to answer yet."""
    if view is not None:
        with method.serving(module, view.task.name) as able:
            if able:
                return module.context.scorer.score(view, "test"), module.context.scorer.score(view, "validation")
    return None, None


class Checkups(StepParticipant):
    """Calls `look` every N steps of a task that has earlier ones.

    Old tasks often dip right after a switch and then recover (De Lange et al. 2023), which the matrix never shows.
    """

    def __init__(self, every_n_steps: int | None, look: Callable[[], None]) -> None:
        self._every, self._look = every_n_steps, look

    def after_step(self, context: Context) -> None:
        if self._every and context.task_index and context.task_step % self._every == 0:
            self._look()
