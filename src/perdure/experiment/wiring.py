"""One pass before training, to prove that everything that is meant to train has an effect on the output."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch import Tensor

from perdure.errors import InputError
from perdure.fisher.signals import evaluation_mode
from perdure.lora import lora_layers
from perdure.models.network import Network

log = logging.getLogger(__name__)

_TOKENS = 8  # enough to follow every path, and quick on a CPU for a model of any size


def inspect(network: Network, inputs: Mapping[str, Tensor]) -> list[str]:
    """Refuse an adapter without effect, and freeze any other such weight, whose gradient DDP would wait for.

    Returns the adapted layers that PEFT cannot serve.
    """
    layers, called = lora_layers(network.backbone), set()
    trainable = {name: p for name, p in network.backbone.named_parameters() if p.requires_grad}
    if "response_ids" in inputs:
        inputs = {name: tensor[:, :_TOKENS] for name, tensor in inputs.items()}
    with ExitStack() as hooks, evaluation_mode(network), torch.enable_grad():
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_hook(lambda module, *_: called.add(module)))
        output = network.features(inputs).sum()
        used = torch.autograd.grad(output, list(trainable.values()), allow_unused=True) if output.requires_grad else ()
    reached = {name for name, gradient in zip(trainable, used, strict=False) if gradient is not None}
    for path in layers:
        if f"{path}.lora_B" not in reached:
            raise InputError(f"LoRA on {path} would have no effect on the output. Leave it out of adapter.targets.")
    for name in trainable.keys() - reached:
        trainable[name].requires_grad_(False)

    beyond_peft = [path for path, layer in layers.items() if layer not in called or network.peft_refuses(path)]
    if beyond_peft:
        log.warning("PEFT cannot apply LoRA to %s, so this run can be exported only with --merged.", beyond_peft[0])
    if read_directly := [path for path, layer in layers.items() if layer not in called]:
        log.warning(
            "The model reads the weight of %s instead of calling it. LoRA works there, but without dropout, and "
            "its Fisher is the `factors` kind, at a backward pass for each example.",
            read_directly[0],
        )
    return beyond_peft
