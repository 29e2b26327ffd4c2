"""`method=ewc_pp`: EWC++ (Chaudhry et al. 2018), whose Fisher is a moving average kept during training."""

from dataclasses import dataclass
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer

from perdure.errors import check_range
from perdure.fisher import statistics
from perdure.growth.change import Change
from perdure.methods.fisher_method import FisherMethod, add_penalty
from perdure.training.protocol import Learner, as_learner


@dataclass(eq=False)
class EWCPlusPlus(FisherMethod):
    """Every `every` steps it measures the step's examples, and older measurements fade by `decay` per example.

    Sums and counts fade alike, so their ratio needs no bias correction. At a task's end, F ← γ·F + that ratio.
    """

    after_first_task: ClassVar[tuple[str, ...]] = ("strength", "gamma")
    gamma: float = 1.0
    decay: float = 0.999
    every: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("method.gamma", self.gamma, at_least=0, at_most=1)
        check_range("method.decay", self.decay, above=0, at_most=1)
        check_range("method.every", self.every, at_least=1)
        self.running: statistics.Statistics = {}
        self._steps = 0  # taken in this task
        self._batches: list[Any] = []  # of the step under way, if it is to be measured

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.before_batches(as_learner(pl_module), [batch])

    def on_step_end(self, trainer: Trainer, learner: Learner) -> None:
        self.after_step(learner)

    def before_batches(self, learner: Learner, batches: list[Any]) -> None:
        add_penalty(learner, self.strength, self.terms, self.fused)
        if self._steps % self.every == 0:
            self._batches += batches

    def after_step(self, learner: Learner) -> None:
        batches, self._batches = self._batches, []
        if not learner.step.skipped:
            self._steps += 1
            if batches and (sums := self.measure(learner, batches)):
                self.running = statistics.add(self.running, sums, self.decay ** float(sums["examples"]))

    def on_growth(self, learner: Learner, change: Change) -> None:
        """The average starts again: the old one knows nothing of the new weights, and would dilute theirs."""
        super().on_growth(learner, change)
        self.running, self._steps = {}, 0

    def on_task_end(self, learner: Learner) -> None:
        self.move_to(learner.device)
        self.consolidate(learner, self.running, self.gamma)
        self.running, self._steps = {}, 0

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"running": self.running, "steps": self._steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.running, self._steps, self._batches = state_dict["running"], state_dict["steps"], []
