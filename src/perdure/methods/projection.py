"""The layers that `gpm` can project, and the projection itself."""

from collections import Counter
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from perdure.extending import is_adaptable, is_transposed
from perdure.lora import LoRALayer


class OrthogonalProjector:
    """Removes from a layer's gradient or step the part that acts on the inputs in an orthonormal basis M [in, k]."""

    def __init__(self, basis: Tensor) -> None:
        self._basis, self._complement = basis, None
        width, used = basis.shape
        if 2 * used > width:  # it is quicker to go through the few directions that are left
            self._complement = torch.linalg.qr(basis, mode="complete").Q[:, used:].contiguous()

    def __call__(self, layer: nn.Module, change: Tensor) -> Tensor:
        """G − G·M·Mᵀ, for a `change` G in the shape of the layer's `input_weight`."""
        rows = change.T if is_transposed(layer) else change.flatten(1)
        if self._complement is None:
            rows = rows - (rows @ self._basis) @ self._basis.T
        else:
            rows = (rows @ self._complement) @ self._complement.T
        return rows.T if is_transposed(layer) else rows.view_as(change)


def projectable_layers(network: nn.Module) -> dict[str, nn.Module]:
    """The linear layers whose weight trains and is not tied to another's, as an output layer's may be."""
    owners = Counter[Tensor](parameter for _, parameter in network.named_parameters(remove_duplicate=False))
    return {
        path: layer
        for path, layer in network.named_modules()
        if isinstance(layer, LoRALayer) or is_adaptable(layer)
        if input_weight(layer).requires_grad and owners[input_weight(layer)] == 1
    }


def input_weight(layer: nn.Module) -> Tensor:
    """The weight that meets the layer's input."""
    return layer.lora_A if isinstance(layer, LoRALayer) else getattr(layer, "weight")  # noqa: B009


def unprotected_parameters(network: nn.Module, layers: Mapping[str, nn.Module], measured: Collection[str]) -> list[str]:
    """The names of the parameters that train, and that no projection of the `measured` layers covers."""
    covered: set[Tensor] = set()
    for path, layer in layers.items():
        if isinstance(layer, LoRALayer) and (path in measured or not layer.lora_B.any()):
            covered |= {layer.lora_A, layer.lora_B}  # an update that is still zero has nothing to lose
        elif path in measured:
            covered.add(input_weight(layer))
    return [name for name, weight in network.named_parameters() if weight.requires_grad and weight not in covered]


def steps_along_gradient(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step is made of gradients alone, so that projecting those is enough."""
    return isinstance(optimizer, torch.optim.SGD) and not optimizer.defaults["weight_decay"]
