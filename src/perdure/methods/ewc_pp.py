"""`method=ewc_pp`: EWC++ (Chaudhry et al. 2018), whose Fisher is a moving average kept during training."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from perdure.errors import InputError, check_choice, check_range
from perdure.fisher import statistics
from perdure.fisher.elastic import ElasticWeights
from perdure.lora import lora_layers
from perdure.methods.base import Method
from perdure.training import ranks
from perdure.training.protocol import Learner, as_learner
from perdure.training.tensor_tree import map_tensors

log = logging.getLogger(__name__)


@dataclass(eq=False)
class EWCPlusPlus(Method):
    """Adds λ/2·(θ − θ*)ᵀ·F·(θ − θ*) to the loss, under the name "penalty".

    Every `every` steps it measures the step's examples, and older measurements fade by `decay` per example.
    Sums and counts fade alike, so their ratio needs no bias correction. At a task's end, F ← γ·F + that ratio.
    """

    strength: float = 100.0
    space: str = "kronecker"
    labels: str = "sampled"
    gamma: float = 1.0
    decay: float = 0.999
    every: int = 10
    directions: int = 16

    def __post_init__(self) -> None:
        check_choice("method.space", self.space, statistics.SPACES)
        check_choice("method.labels", self.labels, ("sampled", "observed"))
        check_range("method.strength", self.strength, at_least=0)
        check_range("method.gamma", self.gamma, at_least=0, at_most=1)
        check_range("method.decay", self.decay, above=0, at_most=1)
        check_range("method.every", self.every, at_least=1)
        check_range("method.directions", self.directions, at_least=1)
        self.elastic = ElasticWeights()
        self.running: statistics.Statistics = {}
        self._steps = 0  # taken in this task
        self._batches: list[Any] = []  # of the step under way, if it is to be measured

    def check(self, network: nn.Module) -> None:
        if self.space != "factors" and not lora_layers(network):
            raise InputError(f"method.space={self.space} needs LoRA. With adapter=none, use method.space=factors.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._move_to(pl_module.device)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        learner = as_learner(pl_module)
        penalty = self.elastic.penalty(learner.network) if self.strength else None
        learner.add_loss("penalty", torch.zeros(()) if penalty is None else self.strength * penalty)
        if self._steps % self.every == 0:
            self._batches.append(batch)

    def on_step_end(self, trainer: Trainer, learner: Learner) -> None:
        batches, self._batches = self._batches, []
        if not learner.step.skipped:
            self._steps += 1
            if batches:
                self._measure(learner, batches)

    def _measure(self, learner: Learner, batches: list[Any]) -> None:
        sums: statistics.Statistics = {}
        for batch in batches:
            likelihoods = partial(learner.log_likelihoods, batch, self.labels == "sampled")
            measured = statistics.measure(learner.network, likelihoods, self.space)
            sums = statistics.add(sums, measured if learner.counts(batch) else map_tensors(measured, torch.zeros_like))
        sums = ranks.total_tensors(sums)
        # One NaN would stay in the average for good, and stop all training from the next task on.
        if torch.stack([value.isfinite().all() for value in sums.values()]).all():
            self.running = statistics.add(self.running, sums, self.decay ** float(sums["examples"]))

    def on_task_end(self, learner: Learner) -> None:
        self._move_to(learner.device)
        if not self.running:
            log.warning("No step of '%s' could be measured, so EWC++ will not protect it.", learner.task_name)
        self.elastic.consolidate(learner.network, self.running, self.gamma, self.directions)
        self.running, self._steps = {}, 0

    def artifacts(self) -> dict[str, dict[str, Tensor]]:
        return {"fisher": self.elastic.fisher}

    def state_dict(self) -> dict[str, Any]:
        return {
            "space": self.space,
            "fisher": self.elastic.fisher,
            "anchor": self.elastic.anchor,
            "running": self.running,
            "steps": self._steps,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["space"] != self.space:
            raise InputError(f"The saved Fisher is for method.space={state_dict['space']}, not {self.space}.")
        self.elastic.fisher, self.elastic.anchor = state_dict["fisher"], state_dict["anchor"]
        self.running, self._steps = state_dict["running"], state_dict["steps"]
        self._batches = []

    def _move_to(self, device: torch.device) -> None:
        self.load_state_dict(map_tensors(self.state_dict(), lambda tensor: tensor.to(device)))
