"""`method=gpm`: Gradient Projection Memory (Saha et al. 2021), which steps only where earlier inputs do not reach."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from perdure.extending import Context, InputError, Need, Term, check_range, measure_inputs, measured_input_bytes
from perdure.lora import LoRALayer
from perdure.methods.projection import (
    OrthogonalProjector,
    input_weight,
    projectable_layers,
    steps_along_gradient,
    unprotected_parameters,
)
from perdure.methods.stacked import StackedAdapters
from perdure.methods.subspace import extended


@dataclass(eq=False)
class GradientProjectionMemory(StackedAdapters):
    """A layer's gradient G becomes G − G·M·Mᵀ, where the basis M spans most of the earlier tasks' inputs to it.

    With any optimiser but SGD without weight decay, the step itself is projected too. A LoRA layer gets a new adapter
    for each task, whose A is kept orthogonal to M. What cannot be projected, such as a bias, a norm or an embedding,
    trains only in the first task that has it.

    Args:
        threshold: The share of a task's input energy that M must hold when it ends. A list has one for each layer,
            and its last serves all further layers.
        max_rows: Of a task, that its inputs are measured on. None for all.
    """

    needs = Need.TASK_BOUNDARIES | Need.TASK_PASS
    saved_attributes = (*StackedAdapters.saved_attributes, "memory", "settled")
    keeps_architecture = True
    leaves_base_alone = True
    threshold: float | list[float] = 0.97
    max_rows: int | None = 300

    def __post_init__(self) -> None:
        super().__post_init__()
        self._thresholds = self.threshold if isinstance(self.threshold, list) else [self.threshold]
        if not self._thresholds or any(type(value) not in (int, float) for value in self._thresholds):
            raise InputError(f"method.threshold={self.threshold} must be a number, or a list with one for each layer.")
        for value in self._thresholds:
            check_range("method.threshold", value, above=0, at_most=1)
        check_range("method.max_rows", self.max_rows, at_least=1)
        self.memory: dict[str, Tensor] = {}  # for each layer M [in, directions]
        self.settled: list[str] = []  # the parameters that have trained, and cannot be projected
        self._projections: dict[str, OrthogonalProjector] = {}  # made from `memory` when they are first needed
        self._before: dict[str, Tensor] = {}  # the weights, during a step that must be projected

    def check(self, network: nn.Module) -> None:
        if not (layers := projectable_layers(network)):
            raise InputError("method=gpm projects linear layers, and none trains here. Use adapter=lora or none.")
        if len(self._thresholds) > len(layers):
            raise InputError(f"method.threshold has {len(self._thresholds)} numbers for {len(layers)} layers.")

    @torch.no_grad()
    def transform_gradients(self, context: Context) -> None:
        # G ← G − G·M·Mᵀ.
        self._before = {}
        for name in self.settled:
            context.network.get_parameter(name).grad = None
        for path in self.memory:
            layer = context.network.get_submodule(path)
            weight = input_weight(layer)
            if weight.grad is None:
                continue
            weight.grad.copy_(self._projection(path)(layer, weight.grad))
            if not (steps_along_gradient(context.optimizer) or isinstance(layer, LoRALayer)):
                self._before[path] = weight.clone()

    def end_task(self, context: Context) -> None:
        # Each layer's M gains the fewest directions by which it holds `threshold` of the task's inputs.
        layers = projectable_layers(context.network)
        inputs = measure_inputs(context, context.task_batches(self.max_rows), layers)
        for position, path in enumerate(layers):
            threshold = self._thresholds[min(position, len(self._thresholds) - 1)]
            # A model may read a weight without calling its layer, and then nothing is known of its inputs.
            if inputs[path].any() or path in self.memory:
                self.memory[path] = extended(self.memory.get(path), inputs[path], threshold)
        unprotected = unprotected_parameters(context.network, layers, self.memory)
        self.settled = list(dict.fromkeys([*self.settled, *unprotected]))
        self._projections = {}

    # The paper has plain SGD, no LoRA and no running statistics. The next two hooks keep its guarantee with them.

    @torch.no_grad()
    def after_step(self, context: Context) -> None:
        # Project the step, which Adam and weight decay take off the projected gradient.
        before, self._before = self._before, {}
        if context.step.skipped:
            return
        for path in self.memory:
            layer = context.network.get_submodule(path)
            weight = input_weight(layer)
            if isinstance(layer, LoRALayer):  # all of A, which begins at random, and may have grown
                weight.copy_(self._projection(path)(layer, weight))
            elif path in before:
                weight.copy_(before[path] + self._projection(path)(layer, weight - before[path]))

    def loss_terms(self, context: Context, batch: object) -> dict[str, Term]:
        # Freeze BatchNorm's statistics, as new ones would move the earlier tasks' outputs.
        if not self.memory:
            return {}
        for layer in context.network.modules():
            if getattr(layer, "track_running_stats", False):
                layer.eval()
        return {}

    def _projection(self, path: str) -> OrthogonalProjector:
        if path not in self._projections:
            self._projections[path] = OrthogonalProjector(self.memory[path])
        return self._projections[path]

    def _further_bytes(self, network: nn.Module) -> int:
        return measured_input_bytes(projectable_layers(network))

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        super().load_state_dict(state_dict)
        self._projections = {}
