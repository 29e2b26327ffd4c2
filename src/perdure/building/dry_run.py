"""One pass before training, to prove that the model runs, and that all that is meant to train affects its output."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor

from perdure.fisher.signals import evaluation_mode
from perdure.lora import lora_layers
from perdure.models.network import Network
from perdure.system.errors import InputError, is_out_of_memory, one_line
from perdure.system.seeding import borrowed_generators, generator_states
from perdure.system.warning_log import warn

_TOKENS = 8  # enough to follow every path, and quick on a CPU for a model of any size


def inspect(network: Network, inputs: Mapping[str, Tensor], default_targets: bool = False) -> list[str]:
    """Take LoRA off the layers that the inputs never reach, or refuse it if the user aimed it there.

    Any other weight without effect is frozen, as DDP would wait for its gradient. Returns the adapted layers
    that PEFT cannot serve.
    """
    layers, called = lora_layers(network.backbone), set()
    trainable = {name: p for name, p in network.backbone.named_parameters() if p.requires_grad}
    if "response_ids" in inputs:
        inputs = {name: tensor[:, :_TOKENS] for name, tensor in inputs.items()}
    inputs = {name: tensor.to(network.device) for name, tensor in inputs.items()}
    with ExitStack() as hooks, evaluation_mode(network), torch.enable_grad():
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_hook(lambda module, *_: called.add(module)))
        with network.in_its_own_precision():
            output = _features(network, inputs).sum()
        used = torch.autograd.grad(output, list(trainable.values()), allow_unused=True) if output.requires_grad else ()
    reached = {name for name, gradient in zip(trainable, used, strict=False) if gradient is not None}
    if (prompts := getattr(network, "prompts", None)) is not None:
        if not reached:
            raise InputError(f"{network.source} does not pass the prompts on to its layers. Use adapter=lora.")
        reached |= {name for name, _ in prompts.named_parameters("prompts")}  # keys learn from a term of their own
    for name in trainable.keys() - reached:
        trainable[name].requires_grad_(False)
    _unwrap(network, [path for path in layers if f"{path}.lora_B" not in reached], default_targets)

    layers = lora_layers(network.backbone)
    beyond_peft = [path for path, layer in layers.items() if layer not in called or network.peft_refuses(path)]
    if beyond_peft:
        warn(f"PEFT cannot apply LoRA to {beyond_peft[0]}, so this run can be exported only with --merged.")
    if read_directly := [path for path, layer in layers.items() if layer not in called]:
        warn(
            f"The model reads the weight of {read_directly[0]} instead of calling it. LoRA works there, but without "
            "dropout, and its Fisher is the `factors` kind, at a backward pass for each example."
        )
    return beyond_peft


def keep_only(network: Network, trained: Collection[str]) -> None:
    """What `inspect` did in an earlier run, for want of a row. That run then `trained` the tensors of these names."""
    layers, towers = lora_layers(network.backbone), tuple(f"{path}." for path in network.other_towers())
    for name, parameter in network.backbone.named_parameters("backbone"):
        parameter.requires_grad_(parameter.requires_grad and name in trained)
    untrained = [path for path in layers if f"backbone.{path}.lora_B" not in trained]
    if len(untrained) == len(layers):  # the method has frozen them all
        untrained = [path for path in layers if path.startswith(towers)]
    _unwrap(network, untrained, default_targets=True)


def _features(network: Network, inputs: Mapping[str, Tensor]) -> Tensor:
    before = generator_states()
    try:
        features = network.features(inputs)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"{network.source or 'The model'} cannot be run on these rows ({one_line(error)}). Choose another model, "
            "or another model.pooling or model.image_size."
        ) from None
    if not torch.equal(before, generator_states()):
        with torch.no_grad(), borrowed_generators():
            if not torch.equal(features, network.features(inputs)):
                warn(
                    f"{network.source} draws random numbers even in evaluation mode, as ViT-MAE does to mask patches, "
                    "so its scores will not repeat. Turn that off in its config.json."
                )
    return features


def _unwrap(network: Network, unreached: list[str], default_targets: bool) -> None:
    layers, towers = lora_layers(network.backbone), tuple(f"{path}." for path in network.other_towers())
    aimed = [] if default_targets else [path for path in unreached if not path.startswith(towers)]
    if aimed or (unreached and len(unreached) == len(layers)):
        raise InputError(
            f"LoRA on {(aimed or unreached)[0]} would have no effect on the output. Leave it out of adapter.targets."
        )
    if unreached and not default_targets:
        warn(f"adapter.targets also matches {len(unreached)} layers that text never reaches, such as {unreached[0]}.")
    for path in unreached:
        network.backbone.set_submodule(path, layers[path].base)
