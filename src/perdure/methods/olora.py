"""`method=olora`: O-LoRA (Wang et al. 2023), a new adapter for each task, kept orthogonal to the earlier ones."""

from dataclasses import dataclass

from perdure.extending import Context, Term, check_range
from perdure.lora import lora_layers
from perdure.methods.stacked import StackedAdapters, total


@dataclass(eq=False)
class OrthogonalLoRA(StackedAdapters):
    """Adds λ·Σ |A′·Aᵀ|ᵖ, over all entries and layers.

    A [rank, in] is the new adapter's, and A′ [earlier ranks, in] holds the rows of every earlier task's.
    The earlier adapters are frozen and stay active.

    Args:
        strength: λ.
        power: p. The paper writes 2. Its authors' code, which gave the published figures and their λ of 0.5, has 1.
    """

    regulariser = True
    after_first_task = ("strength", "power")
    leaves_base_alone = True
    strength: float = 0.05
    power: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("method.strength", self.strength, at_least=0)
        check_range("method.power", self.power, at_least=1)

    def loss_terms(self, context: Context, batch: object) -> dict[str, Term]:
        overlaps = [
            (layer.kept_A @ layer.lora_A.T).abs().pow(self.power).sum()
            for layer in lora_layers(context.network).values()
            if layer.kept_A is not None
        ]
        return {"penalty": self.strength * total(overlaps)}
