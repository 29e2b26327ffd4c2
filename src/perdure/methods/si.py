"""`method=si`: Synaptic Intelligence (Zenke et al. 2017), whose importances come from the path of training."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from perdure.errors import check_range
from perdure.fisher.elastic import ElasticWeights
from perdure.fisher.fused import FusedPenalty
from perdure.fisher.statistics import pad_to
from perdure.growth.change import Change
from perdure.growth.inheritance import inherited
from perdure.methods.base import Method
from perdure.methods.fisher_method import add_penalty
from perdure.training.protocol import Learner, as_learner


@dataclass(eq=False)
class SynapticIntelligence(Method):
    """Adds λ/2·Σ Ω·(θ − θ*)² over the trained parameters. The paper's c is λ/2.

    Each step adds −g·Δθ to a parameter's ω, with g the unclipped gradient of all but the penalty. At a task's
    end Ω += max(ω, 0) / (Δ² + ξ), where Δ is how far the task moved it and ξ is `damping`. A negative Ω would
    reward running away. Among a Trainer's callbacks it must come before the guard, which clips.
    """

    regulariser: ClassVar[bool] = True
    after_first_task: ClassVar[tuple[str, ...]] = ("strength",)
    strength: float = 1.0
    damping: float = 0.1

    def __post_init__(self) -> None:
        check_range("method.strength", self.strength, at_least=0)
        check_range("method.damping", self.damping, above=0)
        self.elastic, self._fused = ElasticWeights(), FusedPenalty()
        self.path: dict[str, Tensor] = {}  # ω
        self.moved: dict[str, Tensor] = {}  # Δ; a sum of steps, as entries that growth adds have no starting point
        self._before: list[tuple[str, Tensor, Tensor, Tensor]] = []  # name, parameter, its value, its gradient

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        add_penalty(as_learner(pl_module), self.strength, [self.elastic], self._fused)

    @torch.no_grad()
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._before = []
        for name, parameter in as_learner(pl_module).network.named_parameters():
            if parameter.grad is None:
                continue
            gradient = parameter.grad.clone()
            if (anchor := self.elastic.anchor.get(name)) is not None:
                old = tuple(map(slice, anchor.shape))
                gradient[old].addcmul_(
                    self.elastic.fisher[f"{name}/diagonal"], parameter[old] - anchor, value=-self.strength
                )
            self._before.append((name, parameter, parameter.clone(), gradient))

    @torch.no_grad()
    def on_step_end(self, trainer: Trainer, learner: Learner) -> None:
        before, self._before = self._before, []
        for name, parameter, value, gradient in () if learner.step.skipped else before:
            step = parameter - value
            for sums in (self.path, self.moved):
                sums[name] = pad_to(sums[name], step.shape) if name in sums else torch.zeros_like(step)
            self.path[name].addcmul_(gradient, step, value=-1)
            self.moved[name].add_(step)

    def on_growth(self, learner: Learner, change: Change) -> None:
        self.elastic = inherited(self.elastic, learner.network, change, "factors")
        self.path, self.moved = change.follow(self.path), change.follow(self.moved)

    def on_task_end(self, learner: Learner) -> None:
        self.move_to(learner.device)
        importances = {
            f"{name}/diagonal": path.clamp_min(0) / (self.moved[name].square() + self.damping)
            for name, path in self.path.items()
        }
        self.elastic.consolidate(learner.network, importances | {"examples": torch.ones(())}, gamma=1.0)
        self.path, self.moved = {}, {}

    def state_dict(self) -> dict[str, Any]:
        return {"term": vars(self.elastic).copy(), "path": self.path, "moved": self.moved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.elastic = ElasticWeights(**state_dict["term"])
        self.path, self.moved = state_dict["path"], state_dict["moved"]
