"""Resampling a vision transformer's positions so that their gradient repeats to the bit on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


def interpolate_positions_on_the_cpu(model: nn.Module) -> None:
    """Resample position tables on the CPU, since CUDA has no deterministic backward pass for it. They are small."""
    for module in model.modules():
        if hasattr(type(module), "interpolate_pos_encoding"):
            vars(module)["interpolate_pos_encoding"] = partial(_positions, module)


def _positions(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    resample = partial(type(module).interpolate_pos_encoding, module, *args, **kwargs)
    if not torch.are_deterministic_algorithms_enabled():
        return resample()
    with _OnTheCpu():
        return resample()


class _OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.interpolate and args[0].requires_grad:
            return func(args[0].cpu(), *args[1:], **kwargs).to(args[0].device)
        return func(*args, **(kwargs or {}))
