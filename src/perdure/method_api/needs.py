"""Checking what a method needs against what it is given, before training."""

from collections.abc import Iterable

from torch import nn

from perdure.lora import lora_layers
from perdure.method_api.combined import has_own, members_of
from perdure.method_api.method import Method, Need
from perdure.models.network import Network
from perdure.system.errors import InputError
from perdure.system.warning_log import warn
from perdure.training.settings import ReplaySettings


def check_method(method: Method, name: str, network: nn.Module, replay: ReplaySettings, adapter: str = "none") -> None:
    """`name` and `adapter` are the method and the adapter as the user has spelled them."""
    method.check_hooks()
    if Need.LORA in method.needs and not lora_layers(network):
        raise InputError(f"{name} cannot work with adapter={adapter}, as it needs LoRA layers. Use adapter=lora.")
    if Need.LANGUAGE_MODEL in method.needs and not getattr(network, "generative", False):
        raise InputError(f"{name} needs a run whose model answers in words. Choose a causal one, with model.head=lm.")
    if Need.CLASS_INCREMENTAL in method.needs and not isinstance(network, Network):
        raise InputError(
            f"{name} needs the classes of rows, which perdure knows only in its own runs. Use perdure.run."
        )
    if Need.REPLAY_BUFFER in method.needs and not replay.size:
        raise InputError(f"{name} needs a buffer, and replay.size is 0. Raise it.")
    method.check(network)


def warn_of_idle_hooks(method: Method, hooks: Iterable[str], where: str) -> None:
    """`hooks` are those of Lightning that `where` never calls."""
    for hook in hooks:
        for member in members_of(method).values():
            if has_own(member, hook):
                warn(f"{type(member).__name__} has {hook}, which {where} never calls. Use after_step or end_task.")
