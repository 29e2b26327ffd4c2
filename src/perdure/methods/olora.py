"""`method=olora`: O-LoRA (Wang et al. 2023), a new adapter for each task, kept orthogonal to the earlier ones."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from perdure.errors import InputError, check_range
from perdure.lora import lora_layers
from perdure.methods.base import Method
from perdure.training.module import TaskModule
from perdure.training.protocol import Learner, as_learner
from perdure.training.tensor_tree import size_in_bytes


@dataclass(eq=False)
class OrthogonalLoRA(Method):
    """Adds λ·Σ |A′·Aᵀ|ᵖ over all entries and layers, where A′ holds the rows of every earlier task's A.

    The earlier adapters are frozen and stay active. The paper writes p = 2; its authors' code, from which the
    published figures and their λ of 0.5 come, has p = 1.
    """

    regulariser: ClassVar[bool] = True
    after_first_task: ClassVar[tuple[str, ...]] = ("strength", "power")
    strength: float = 0.05
    power: float = 1.0

    def __post_init__(self) -> None:
        check_range("method.strength", self.strength, at_least=0)
        check_range("method.power", self.power, at_least=1)
        self.ranks: dict[str, int] = {}  # that each adapter starts with, whatever the last one grew to

    def check(self, network: nn.Module) -> None:
        if not lora_layers(network):
            raise InputError("method=olora cannot work with adapter=none. Use adapter=lora.")

    def on_task_start(self, learner: TaskModule) -> None:
        for path, layer in lora_layers(learner.network).items():
            rank = self.ranks.setdefault(path, layer.rank)
            if learner.stage.tasks.start:
                layer.keep(rank)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        learner = as_learner(pl_module)
        overlaps = [
            (layer.kept_A @ layer.lora_A.T).abs().pow(self.power).sum()
            for layer in lora_layers(learner.network).values()
            if layer.kept_A is not None
        ]
        learner.add_loss("penalty", self.strength * torch.stack(overlaps).sum() if overlaps else torch.zeros(()))

    def state_bytes(self, learner: Learner) -> int:
        return size_in_bytes([(layer.kept_A, layer.kept_B) for layer in lora_layers(learner.network).values()])

    def state_dict(self) -> dict[str, Any]:
        return {"ranks": dict(self.ranks)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.ranks = dict(state_dict["ranks"])
