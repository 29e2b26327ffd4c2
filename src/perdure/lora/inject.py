"""Choosing a model's layers and wrapping them in LoRA."""

import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from perdure.lora.layer import LoRALayer, check_settings, is_adaptable, is_linear, tied_parameters
from perdure.system.errors import InputError, suggest

# What a glob over module paths never holds. "layer.1.*" stays a glob, so it cannot match layer.10.
_REGEX = re.compile(r"^\.\*|[\\(|^$+]")


def inject(
    model: nn.Module,
    targets: str | Sequence[str],
    rank: int = 8,
    alpha: float = 16.0,
    dropout: float = 0.0,
    rslora: bool = False,
) -> dict[str, LoRALayer]:
    """Freeze a model and wrap some of its linear layers or convolutions in LoRA.

    Args:
        model: It is changed in place.
        targets: Each is the end of a module path (`query`, `self.query`), a glob for it (`layer.[45].*.query`), or a
            regular expression for the whole path (`.*\\.(query|value)`).
            One that matches any linear layer selects no convolution.
        rank: The rank of the update.
        alpha: The update is scaled by alpha/rank.
        dropout: The dropout on the update's input.
        rslora: Whether it is scaled by alpha/√rank instead.

    Returns:
        The new layers by path.

    Raises:
        InputError: If a target selects nothing, or the model has LoRA layers already.
    """
    check_settings(rank, alpha, dropout)
    if lora_layers(model):
        raise InputError("This model already has LoRA layers. Name all targets in one call.")
    adaptable = {path: module for path, module in model.named_modules() if path and is_adaptable(module)}
    paths = select_layers(targets, adaptable)
    model.requires_grad_(False)
    for path in paths:
        model.set_submodule(path, LoRALayer(model.get_submodule(path), rank, alpha, dropout, rslora))
    return lora_layers(model)


def select_layers(targets: str | Sequence[str], layers: Mapping[str, nn.Module]) -> list[str]:
    """The paths of those `layers` that `targets` select, in their order."""
    targets = [targets] if isinstance(targets, str) else list(targets)
    if not targets:
        raise InputError("adapter.targets is empty. Name at least one linear layer, or leave it unset.")
    found: set[str] = set()
    for target in targets:
        matched = _select(target, layers)
        found.update([path for path in matched if is_linear(layers[path])] or matched)
    return [path for path in layers if path in found]


def _select(target: str, paths: Collection[str]) -> list[str]:
    if _REGEX.search(target):
        try:
            found = list(filter(re.compile(target).fullmatch, paths))
        except re.error as error:
            raise InputError(f"adapter.targets: '{target}' is not a regular expression: {error}.") from None
    else:
        found = [p for p in paths if fnmatch.fnmatchcase(p, target) or fnmatch.fnmatchcase(p, f"*.{target}")]
    if not found:
        ends = {p if p.rpartition(".")[2].isdigit() or "." in target else p.rpartition(".")[2] for p in paths}
        raise InputError(f"adapter.targets: '{target}' matches no linear layer. {suggest(target, ends)}")
    return found


def lora_layers(model: nn.Module) -> dict[str, LoRALayer]:
    """The LoRA layers in a model, by path.

    Args:
        model: Any module.
    """
    return {path: module for path, module in model.named_modules() if isinstance(module, LoRALayer)}


def merge_layers(model: nn.Module) -> None:
    """Fold every LoRA layer's update into its base weight, or none of them."""
    layers, tied = lora_layers(model), tied_parameters(model)
    for path, layer in layers.items():
        if layer.base.weight in tied:
            raise InputError(f"{path} shares its weight with another layer, which merging would change too.")
    for layer in layers.values():
        layer.merge()


def remove(model: nn.Module) -> None:
    """Put each base layer back in its place, with the update only if that has been merged."""
    for path, layer in lora_layers(model).items():
        model.set_submodule(path, layer.base)


@dataclass(frozen=True)
class ParameterCounts:
    """How many numbers a model has.

    Args:
        trainable: In the parameters that require gradients.
        total: In all of them.
    """

    trainable: int
    total: int

    @property
    def ratio(self) -> float:
        """The share of all parameters that trains."""
        return self.trainable / self.total


def count_parameters(model: nn.Module) -> ParameterCounts:
    """Count the trainable parameters and all of them. A tied weight counts once.

    Args:
        model: Any module.
    """
    parameters = list(model.parameters())
    return ParameterCounts(
        trainable=sum(p.numel() for p in parameters if p.requires_grad),
        total=sum(p.numel() for p in parameters),
    )
