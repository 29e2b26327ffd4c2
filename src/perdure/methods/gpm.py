"""`method=gpm`: Gradient Projection Memory (Saha et al. 2021), which steps only where earlier inputs do not reach."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from perdure.extending import Context, InputError, Need, Term, check_range, is_adaptable, is_transposed, measure_inputs
from perdure.lora import LoRALayer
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
        self._complements: dict[str, Tensor] = {}
        self._before: dict[str, Tensor] = {}  # the weights, during a step that must be projected

    def check(self, network: nn.Module) -> None:
        if not (layers := _layers(network)):
            raise InputError("method=gpm projects linear layers, and none trains here. Use adapter=lora or none.")
        if len(self._thresholds) > len(layers):
            raise InputError(f"method.threshold has {len(self._thresholds)} numbers for {len(layers)} layers.")

    def loss_terms(self, context: Context, batch: object) -> dict[str, Term]:
        if self.memory:  # new statistics would move the earlier tasks' outputs, however the weights are projected
            for layer in context.network.modules():
                if getattr(layer, "track_running_stats", False):
                    layer.eval()
        return {}

    @torch.no_grad()
    def transform_gradients(self, context: Context) -> None:
        optimizer, self._before = context.optimizer, {}
        follows_gradient = isinstance(optimizer, torch.optim.SGD) and not optimizer.defaults["weight_decay"]
        for name in self.settled:
            context.network.get_parameter(name).grad = None
        for path in self.memory:
            layer = context.network.get_submodule(path)
            if (weight := _weight(layer)).grad is not None:
                weight.grad.copy_(self._projected(path, layer, weight.grad))
                if not (follows_gradient or isinstance(layer, LoRALayer)):
                    self._before[path] = weight.clone()

    @torch.no_grad()
    def after_step(self, context: Context) -> None:
        before, self._before = self._before, {}
        for path in self.memory if not context.step.skipped else ():
            weight = _weight(layer := context.network.get_submodule(path))
            if isinstance(layer, LoRALayer):  # all of A, which begins at random, and may have grown
                weight.copy_(self._projected(path, layer, weight))
            elif path in before:
                weight.copy_(before[path] + self._projected(path, layer, weight - before[path]))

    def _projected(self, path: str, layer: nn.Module, change: Tensor) -> Tensor:
        rows, basis = change.T if is_transposed(layer) else change.flatten(1), self.memory[path]
        width, used = basis.shape
        if 2 * used <= width:
            rows = rows - (rows @ basis) @ basis.T
        else:  # it is quicker to go through the few directions that are left
            if path not in self._complements:
                self._complements[path] = torch.linalg.qr(basis, mode="complete").Q[:, used:].contiguous()
            rows = (rows @ self._complements[path]) @ self._complements[path].T
        return rows.T if is_transposed(layer) else rows.view_as(change)

    def end_task(self, context: Context) -> None:
        layers, self._complements = _layers(context.network), {}
        inputs = measure_inputs(context, context.task_batches(self.max_rows), layers)
        may_train: set[Tensor] = set()
        for position, (path, layer) in enumerate(layers.items()):
            threshold = self._thresholds[min(position, len(self._thresholds) - 1)]
            # A model may read a weight without calling its layer, and then nothing is known of its inputs.
            if inputs[path].any() or path in self.memory:
                self.memory[path] = extended(self.memory.get(path), inputs[path], threshold)
            if isinstance(layer, LoRALayer) and (path in self.memory or not layer.lora_B.any()):
                may_train |= {layer.lora_A, layer.lora_B}  # an update that is still zero has nothing to lose
            elif path in self.memory:
                may_train.add(_weight(layer))
        others = (name for name, p in context.network.named_parameters() if p.requires_grad and p not in may_train)
        self.settled = list(dict.fromkeys([*self.settled, *others]))

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        super().load_state_dict(state_dict)
        self._complements = {}


def _layers(network: nn.Module) -> dict[str, nn.Module]:
    """Those whose weight trains, and is not tied to another's, as an output layer's may be to the embedding."""
    owners = Counter[Tensor](parameter for _, parameter in network.named_parameters(remove_duplicate=False))
    linear = {path: one for path, one in network.named_modules() if isinstance(one, LoRALayer) or is_adaptable(one)}
    return {path: one for path, one in linear.items() if _weight(one).requires_grad and owners[_weight(one)] == 1}


def _weight(layer: nn.Module) -> Tensor:
    """The one that meets the layer's input."""
    return layer.lora_A if isinstance(layer, LoRALayer) else getattr(layer, "weight")  # noqa: B009
