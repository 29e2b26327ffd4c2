"""`method=n_lora`: N-LoRA (Yang et al. 2025), a sparse update for each task, so that few entries collide."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from perdure.extending import Context, InputError, Term, check_choice, check_range
from perdure.lora import LoRALayer, lora_layers
from perdure.methods.stacked import StackedAdapters, penalty_on_update, total


@dataclass(eq=False)
class NonCollidingLoRA(StackedAdapters):
    """Adds λ·Σ |ΔW| over all entries of each layer's new update ΔW = s·B·A [out, in], in the first task too.

    Args:
        strength: λ.
        product: "update", as in the paper. Its authors' code, which gave the published figures and their λ of 0.4,
            has "reversed": the entries of A·B [rank, rank], which exists only for a square layer.
    """

    regulariser = True
    leaves_base_alone = True
    strength: float = 1e-3
    product: str = "update"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("method.strength", self.strength, at_least=0)
        check_choice("method.product", self.product, ("update", "reversed"))

    def loss_terms(self, context: Context, batch: object) -> dict[str, Term]:
        return {"penalty": self.strength * total([self._norm(one) for one in lora_layers(context.network).values()])}

    def _norm(self, layer: LoRALayer) -> Tensor:
        if self.product == "reversed":
            return (layer.lora_A @ layer.lora_B).abs().sum()
        return penalty_on_update(layer, torch.sign, degree=1)

    def check(self, network: nn.Module) -> None:
        for path, layer in lora_layers(network).items():
            if self.product == "reversed" and layer.in_features != layer.out_features:
                raise InputError(
                    f"method.product=reversed needs square layers, and {path} has {layer.in_features} inputs and "
                    f"{layer.out_features} outputs. Use method.product=update, or other adapter.targets."
                )
