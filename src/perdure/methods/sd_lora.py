"""`method=sd_lora`: SD-LoRA (Wu et al. 2025), which freezes the directions of earlier updates and not their sizes."""

from dataclasses import dataclass
from itertools import pairwise

from perdure.extending import Context
from perdure.lora import lora_layers
from perdure.methods.stacked import StackedAdapters


@dataclass(eq=False)
class MagnitudeDirectionLoRA(StackedAdapters):
    """A layer's update [out, in] is Σₖ αₖ·ΔWₖ/‖ΔWₖ‖ + s·B·A, of which the numbers αₖ and the new B and A train.

    ΔWₖ is the frozen update of the earlier task k.
    Each layer has its own αₖ, which a task takes over from the one before, so no output changes when a task begins.
    The authors' code shares them among the layers, and sets them to 0.8 for each task.
    """

    saved_attributes = (*StackedAdapters.saved_attributes, "ends")
    leaves_base_alone = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ends: dict[str, list[int]] = {}  # where each earlier task's ranks end, among a layer's kept ones

    def begin_task(self, context: Context) -> None:
        super().begin_task(context)
        for path, layer in lora_layers(context.network).items():
            if layer.kept_A is not None and layer.trains:  # one that grew may have been frozen
                self.ends[path] = [*self.ends.get(path, ()), len(layer.kept_A)]
                layer.train_magnitudes([end - start for start, end in pairwise([0, *self.ends[path]])])

    def end_task(self, context: Context) -> None:
        for layer in lora_layers(context.network).values():
            layer.train_magnitudes([])
