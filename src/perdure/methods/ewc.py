"""`method=ewc`: Elastic Weight Consolidation (Kirkpatrick et al. 2017), with a penalty for each earlier task."""

from dataclasses import dataclass
from typing import Any, ClassVar

from perdure.errors import check_range
from perdure.fisher.elastic import ElasticWeights
from perdure.methods.fisher_method import FisherMethod
from perdure.training.protocol import Learner
from perdure.training.tensor_tree import Settled


@dataclass(eq=False)
class EWC(FisherMethod):
    """Each task keeps its own Fisher and its own anchor, so state and time grow with the number of tasks."""

    after_first_task: ClassVar[tuple[str, ...]] = ("strength",)
    max_rows: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("method.max_rows", self.max_rows, at_least=1)
        self._settled: list[Settled] = []

    def on_task_end(self, learner: Learner) -> None:
        if self.elastic.fisher:
            self.terms.append(ElasticWeights())
        self.consolidate(learner, self.measure(learner, learner.task_batches(self.max_rows)), gamma=0.0)

    def state_dict(self) -> dict[str, Any]:
        """A term stays as its task left it, unless growth replaces it, so checkpoints need write it only once."""
        if not self.terms[0].fisher:
            return super().state_dict()
        known = {id(part["fisher"]): part for part in self._settled}
        self._settled = [known.get(id(term.fisher)) or Settled(vars(term)) for term in self.terms]
        return {"space": self.space, "terms": list(self._settled)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._settled = [term for term in state_dict["terms"] if isinstance(term, Settled)]
