"""`method=frozen`: only the heads train. What the pretrained model is worth on its own."""

from dataclasses import dataclass
from typing import ClassVar

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from perdure.errors import InputError
from perdure.methods.base import Method
from perdure.models.network import Network
from perdure.training.module import TaskModule


@dataclass(eq=False)
class Frozen(Method):
    """A model that answers in words has no heads, so it takes no step and is scored as it came.

    Where the backbone ends in the tasks' shared output layer, that layer trains as the adapter would have it.
    """

    keeps_architecture: ClassVar[bool] = True
    without_dropout: ClassVar[bool] = True

    def prepare(self, network: Network) -> None:
        layer = network.output_layer()
        head = set(layer.parameters()) if layer is not None else set()
        for parameter in network.backbone.parameters():
            if parameter not in head:
                parameter.requires_grad_(False)

    def check(self, network: nn.Module) -> None:
        if network.has_output and not any(parameter.requires_grad for parameter in network.parameters()):
            raise InputError("method=frozen trains only the output layer, and adapter.targets leaves it out. Add it.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        assert isinstance(pl_module, TaskModule)
        pl_module.network.backbone.eval()  # no dropout, and no batch statistics that drift
