"""`method=inflora`: InfLoRA (Liang and Li 2024), whose A is fixed to directions that no earlier task has used."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from perdure.extending import Context, Need, Term, check_range, measure_inputs, measured_input_bytes, pad_to, warn
from perdure.lora import lora_layers
from perdure.methods.stacked import StackedAdapters
from perdure.methods.subspace import extended, free_directions

_ROW_LENGTH = 3**-0.5  # that of LoRA's usual random rows


@dataclass(eq=False)
class InterferenceFreeLoRA(StackedAdapters):
    """Fixes each new adapter's A [rank, in] so that its update does not act on earlier inputs, and trains only B:

        A ∝ the top principal directions of X − M·Mᵀ·X

    X [in, tokens] holds the task's inputs to the layer, and the memory M [in, directions] is an orthonormal basis.
    When task t of T (from 0) ends, the memory grows until it holds a share ε + (1 − ε)·t/T of that task's input energy.
    Outside a run T is unknown, and the share stays ε. Ranks that growth adds get the next directions.

    Args:
        threshold: ε.
        power: A direction's energy is the inputs' variance along it to this power. The paper has 1. Its authors' code,
            which gave the published figures, has 2, and so protects fewer directions.
        max_rows: In each of the two passes over a task. By default, all of its training rows.
    """

    needs = StackedAdapters.needs | Need.TASK_PASS
    saved_attributes = (*StackedAdapters.saved_attributes, "memory", "designed")
    keeps_architecture = True
    leaves_base_alone = True
    threshold: float = 0.9999
    power: float = 2.0
    max_rows: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("method.threshold", self.threshold, above=0, at_most=1)
        check_range("method.power", self.power, at_least=1, at_most=2)
        check_range("method.max_rows", self.max_rows, at_least=1)
        self.memory: dict[str, Tensor] = {}  # for each layer an orthonormal basis [in, directions]
        self.designed: dict[str, int] = {}  # how many rows of each layer's A have been set

    def begin_task(self, context: Context) -> None:
        super().begin_task(context)
        for path, layer in lora_layers(context.network).items():
            if layer.lora_B.any():  # adapter.init has brought an update, which another A would destroy
                layer.keep(layer.rank)
            layer.lora_A.requires_grad_(False)
            self.designed[path] = 0
        self._design(context)

    def end_task(self, context: Context) -> None:
        progress = context.task_index / context.n_tasks if context.n_tasks else 0
        threshold = self.threshold + (1 - self.threshold) * progress
        for path, inputs in self._inputs(context).items():
            self.memory[path] = extended(self.memory.get(path), inputs, threshold)

    @torch.no_grad()
    def _design(self, context: Context) -> None:
        """Set the rows of A that are still random. Their columns of B are zero, so no output changes."""
        layers = lora_layers(context.network)
        for path, inputs in self._inputs(context).items():
            a, done = layers[path].lora_A, self.designed[path]
            taken = torch.cat([self.memory.get(path, a[:0].T), a[:done].T / _ROW_LENGTH], dim=1)
            rows = free_directions(inputs, taken)[0].T[: len(a) - done]
            if not (done or len(rows)):
                warn("Some LoRA layers cannot learn '%s': they have no free input direction.", context.task_name)
            a[done:] = _ROW_LENGTH * pad_to(rows, a[done:].shape)
            self.designed[path] = len(a)

    def _inputs(self, context: Context) -> dict[str, Tensor]:
        """For each layer, X as its principal directions, with their variances raised to `power`."""
        roots = measure_inputs(context, context.task_batches(self.max_rows), lora_layers(context.network))
        return {path: root * root.norm(dim=0) ** (self.power - 1) for path, root in roots.items()}

    def loss_terms(self, context: Context, batch: object) -> dict[str, Term]:
        # The paper has no growth. Ranks that one has added are designed before they train.
        if any(layer.rank > self.designed[path] for path, layer in lora_layers(context.network).items()):
            self._design(context)
        return {}

    def _further_bytes(self, network: nn.Module) -> int:
        return measured_input_bytes(lora_layers(network))
