"""What the EWC family shares: its settings, and measuring the Fisher on batches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from perdure.errors import InputError, check_choice, check_range
from perdure.fisher import statistics
from perdure.fisher.elastic import ElasticWeights
from perdure.fisher.fused import FusedPenalty
from perdure.growth.change import Change
from perdure.growth.inheritance import inherited
from perdure.lora import lora_layers
from perdure.methods.base import Method
from perdure.training import ranks
from perdure.training.protocol import Learner, as_learner
from perdure.training.tensor_tree import map_tensors
from perdure.warning_log import warn


def add_penalty(learner: Learner, strength: float, terms: Sequence[ElasticWeights], fused: FusedPenalty) -> None:
    """λ/2·(θ − θ*)ᵀ·F·(θ − θ*) for each term, under the name "penalty"."""
    found = fused(terms, learner.network) if strength else None
    learner.add_loss("penalty", torch.zeros(()) if found is None else strength * found)


@dataclass(eq=False)
class FisherMethod(Method):
    regulariser: ClassVar[bool] = True
    strength: float = 100.0
    space: str = "kronecker"
    labels: str = "sampled"
    directions: int = 16

    def __post_init__(self) -> None:
        check_choice("method.space", self.space, statistics.SPACES)
        check_choice("method.labels", self.labels, ("sampled", "observed"))
        check_range("method.strength", self.strength, at_least=0)
        check_range("method.directions", self.directions, at_least=1)
        self.terms = [ElasticWeights()]
        self.fused = FusedPenalty()

    @property
    def elastic(self) -> ElasticWeights:
        """The newest term, which for the online methods is the only one."""
        return self.terms[-1]

    def check(self, network: nn.Module) -> None:
        if self.space != "factors" and not lora_layers(network):
            raise InputError(f"method.space={self.space} needs LoRA. With adapter=none, use method.space=factors.")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        add_penalty(as_learner(pl_module), self.strength, self.terms, self.fused)

    def on_growth(self, learner: Learner, change: Change) -> None:
        self.terms = [inherited(term, learner.network, change, self.space) for term in self.terms]

    def measure(self, learner: Learner, batches: Iterable[Any]) -> statistics.Statistics:
        """Summed over the ranks. Empty if not finite: one NaN would stop all training from the next task on."""
        sums: statistics.Statistics = {}
        for batch in (part for whole in batches for part in learner.fisher_batches(whole)):
            likelihoods = partial(learner.log_likelihoods, batch, self.labels == "sampled")
            measured = statistics.measure(learner.network, likelihoods, self.space)
            measured = measured if learner.counts(batch) else map_tensors(measured, torch.zeros_like)
            if sums.keys() == measured.keys():  # in place, as a pass over a task has hundreds of batches
                torch._foreach_add_(list(sums.values()), [measured[key] for key in sums])
            else:
                sums = map_tensors(statistics.add(sums, measured), torch.clone)
        sums = ranks.total_tensors(sums)
        return sums if sums and torch.stack([value.isfinite().all() for value in sums.values()]).all() else {}

    def consolidate(self, learner: Learner, sums: statistics.Statistics, gamma: float) -> None:
        if not sums:
            warn("The Fisher of '%s' could not be measured, so nothing will protect it.", learner.task_name)
        self.elastic.consolidate(learner.network, sums, gamma, self.directions)

    def artifacts(self) -> dict[str, dict[str, Tensor]]:
        return {"fisher": self.elastic.fisher}

    def state_dict(self) -> dict[str, Any]:
        return {"space": self.space, "terms": [vars(term).copy() for term in self.terms]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["space"] != self.space:
            raise InputError(f"The saved Fisher is for method.space={state_dict['space']}, not {self.space}.")
        self.terms = [ElasticWeights(**term) for term in state_dict["terms"]]
