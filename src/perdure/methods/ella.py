"""`method=ella`: ELLA (Das Biswas et al. 2026), which keeps an update off the entries that earlier ones have used."""

from dataclasses import dataclass

from torch import Tensor

from perdure.extending import Context, Term, check_range
from perdure.lora import LoRALayer, lora_layers
from perdure.methods.stacked import StackedAdapters, penalty_on_update, total


@dataclass(eq=False)
class ELLA(StackedAdapters):
    """Adds λ·Σ (ΔW ⊙ W′)², over all entries and layers.

    ΔW = s·B·A [out, in] is the new update, and W′ [out, in] the sum of the earlier ones.
    W′ is formed from the frozen adapters for one layer at a time, and is never stored.

    Args:
        strength: λ.
    """

    regulariser = True
    after_first_task = ("strength",)
    leaves_base_alone = True
    strength: float = 100.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("method.strength", self.strength, at_least=0)

    def loss_terms(self, context: Context, batch: object) -> dict[str, Term]:
        layers = (layer for layer in lora_layers(context.network).values() if layer.kept_A is not None)
        return {"penalty": self.strength * total([_alignment(layer) for layer in layers])}


def _alignment(layer: LoRALayer) -> Tensor:
    assert layer.kept_A is not None and layer.kept_B is not None
    earlier = (layer.scale * layer.kept_B) @ layer.kept_A
    return penalty_on_update(layer, lambda update: 2 * earlier.square_().mul_(update), degree=2)
