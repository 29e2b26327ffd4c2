"""`method=ewc`: Elastic Weight Consolidation (Kirkpatrick et al. 2017), with a penalty for each earlier task."""

from dataclasses import dataclass
from typing import ClassVar

from perdure.errors import check_range
from perdure.fisher.elastic import ElasticWeights
from perdure.methods.fisher_method import FisherMethod
from perdure.training.protocol import Learner


@dataclass(eq=False)
class EWC(FisherMethod):
    """Each task keeps its own Fisher and its own anchor, so state and time grow with the number of tasks."""

    after_first_task: ClassVar[tuple[str, ...]] = ("strength",)
    max_rows: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("method.max_rows", self.max_rows, at_least=1)

    def on_task_end(self, learner: Learner) -> None:
        if self.elastic.fisher:
            self.terms.append(ElasticWeights())
        self.consolidate(learner, self.measure(learner, learner.task_batches(self.max_rows)), gamma=0.0)
