"""`growth.freeze`: what grew for a task stays as it was when that task ended."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from perdure.growth.additions import Addition
from perdure.training.context import Context
from perdure.training.loop import StepParticipant


class HeldEntries(StepParticipant):
    """Keeps parts of some parameters as they are now. They get no gradient, and are put back after each step, since
    momentum and weight decay would move them all the same.
    """

    def __init__(self, masks: Mapping[nn.Parameter, Tensor]) -> None:
        """A mask is true at the entries to keep."""
        self._held = [(parameter, mask, parameter.detach().clone()) for parameter, mask in masks.items()]

    def transform_gradients(self, context: Context) -> None:
        for parameter, mask, _ in self._held:
            if parameter.grad is not None:
                parameter.grad.masked_fill_(mask, 0)

    @torch.no_grad()
    def after_step(self, context: Context) -> None:
        for parameter, mask, value in self._held:
            parameter.copy_(torch.where(mask, value, parameter))


class FrozenGrowth:
    """A new parameter stops training, and the new entries of an old one are held."""

    def __init__(self) -> None:
        self._young: list[Addition] = []  # of the task under way
        self._held: list[Addition] = []
        #: The names of the whole parameters that have trained and are now frozen.
        self.names: set[str] = set()

    def note(self, additions: Sequence[Addition]) -> None:
        self._young += additions

    def begin_task(self, network: nn.Module, freeze: bool) -> None:
        young, self._young = self._young, []
        if not freeze:
            return
        for addition in young:
            if any(addition.before):
                self._held.append(addition)
            else:
                network.get_parameter(addition.name).requires_grad_(False)
                self.names.add(addition.name)

    def participants(self, network: nn.Module) -> list[HeldEntries]:
        """For one fit."""
        masks: dict[nn.Parameter, Tensor] = {}
        for addition in self._held:
            parameter = network.get_parameter(addition.name)
            masks[parameter] = addition.mask(parameter) | masks.get(parameter, False)
        return [HeldEntries(masks)] if masks else []

    def state_dict(self) -> dict[str, Any]:
        lists = {"young": self._young, "held": self._held}
        return {"names": sorted(self.names), **{key: list(map(vars, own)) for key, own in lists.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._young, self._held = ([Addition(**one) for one in state_dict[key]] for key in ("young", "held"))
        self.names |= set(state_dict["names"])
