"""The one definition of a trained model: what it is at a moment, beyond its base.

Checkpoints, roll-back, `init_from`, a sweep's shared work, adapters' folders (and so `evaluate` and `export`), online
learning and `fit_task` all go through `ModelState`, so the model that is saved is the model that was scored.
"""

from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor, nn

from perdure.checkpointing import weights as trained
from perdure.growth import structure
from perdure.heads.base import is_of_a_head
from perdure.heads.fitted import is_temporary
from perdure.lora import LoRALayer, lora_layers
from perdure.lora.inject import remove
from perdure.models.network import Network


@dataclass
class ModelState:
    #: Every parameter and buffer that trains or differs from the base, by its name in the network.
    weights: dict[str, Tensor]
    #: The steps of growth in depth and width, in order.
    growth: list[dict[str, Any]] = field(default_factory=list)
    #: How many outputs each head has, in the order of their positions.
    heads: dict[str, int] = field(default_factory=dict)
    #: The scale of each LoRA layer, by its path in the backbone. If empty, the network's own layers are kept.
    lora_scales: dict[str, float] = field(default_factory=dict)
    #: The backbone's parameters that train, which a method may have chosen. If None, they are left as they are.
    trainable: list[str] | None = None

    @classmethod
    def capture(cls, network: nn.Module) -> Self:
        """Its `weights` are the live tensors: store or copy them before training goes on."""
        weights = trained.trained_weights(network)
        if not isinstance(network, Network):
            return cls(weights)
        scales = {path: layer.scale for path, layer in lora_layers(network.backbone).items()}
        trainable = [name for name, parameter in network.backbone.named_parameters() if parameter.requires_grad]
        return cls(weights, list(network.lineage.growth), dict(network.heads.sizes), scales, trainable)

    def apply(self, network: nn.Module) -> None:
        """Make `network` this model. It is its base with an adapter, or the same model at another moment.

        Heads that were added later stay. Raises InputError, naming a tensor, if the two do not fit.
        """
        later = self._shape(network) if isinstance(network, Network) else set()
        trained.renew_adapters(network, self.weights, only_misfits=True)
        live = {name: tensor for name, tensor in trained.trained_weights(network).items() if name not in later}
        # PEFT's format has no place for buffers, and is used only where they are still the base's. An export leaves
        # out the temporary heads.
        optional = {name for name, _ in network.named_buffers(remove_duplicate=False) if not is_of_a_head(name)}
        optional |= {name for name in live if is_of_a_head(name) and is_temporary(name)}
        trained.load_weights({n: t for n, t in live.items() if n in self.weights or n not in optional}, self.weights)
        if isinstance(network, Network) and self.trainable is not None:
            trainable = set(self.trainable)
            for name, parameter in network.backbone.named_parameters():
                parameter.requires_grad_(name in trainable)

    def _shape(self, network: Network) -> set[str]:
        """Give it this model's layers and heads. Returns the names of its tensors that came after this moment."""
        backbone = network.backbone
        if self.lora_scales and self.lora_scales.keys() != lora_layers(backbone).keys():
            remove(backbone)
            backbone.requires_grad_(False)
            for path, module in list(backbone.named_modules()):
                if path in self.lora_scales:
                    backbone.set_submodule(path, LoRALayer(module, rank=1))
            network.lineage.frozen = trained.frozen_names(network)
        for step in self.growth[len(network.lineage.growth) :]:
            structure.apply(network, step)
        for path, layer in lora_layers(backbone).items():
            layer.scale = self.lora_scales.get(path, layer.scale)
        for name, outputs in self.heads.items():
            network.add_head(name, outputs)
        of_later_heads = {
            f"heads.{position}.{name}"
            for position in range(len(self.heads), len(network.heads))
            for name in network.heads[position].state_dict()
        }
        return of_later_heads | trained.claim_for_training(network, self.weights)
