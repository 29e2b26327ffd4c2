"""`method=online_ewc`: one penalty for all tasks (Schwarz et al. 2018), from a pass over each when it ends."""

from dataclasses import dataclass
from typing import ClassVar

from perdure.errors import check_range
from perdure.methods.fisher_method import FisherMethod
from perdure.training.protocol import Learner


@dataclass(eq=False)
class OnlineEWC(FisherMethod):
    """At a task's end F ← γ·F + the task's Fisher, and the anchor moves."""

    after_first_task: ClassVar[tuple[str, ...]] = ("strength", "gamma")
    gamma: float = 1.0
    max_rows: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("method.gamma", self.gamma, at_least=0, at_most=1)
        check_range("method.max_rows", self.max_rows, at_least=1)

    def on_task_end(self, learner: Learner) -> None:
        self.move_to(learner.device)
        self.consolidate(learner, self.measure(learner, learner.task_batches(self.max_rows)), self.gamma)
