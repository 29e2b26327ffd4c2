"""`method=frozen`: only the heads train. What the pretrained model is worth on its own."""

from dataclasses import dataclass

from torch import nn

from perdure.extending import InputError, Method, head_parameters


@dataclass(eq=False)
class Frozen(Method):
    """A model that answers in words has no heads, so it takes no step and is scored as it came.

    Where the backbone ends in the tasks' shared output layer, that layer trains as the adapter would have it.
    """

    keeps_architecture = True
    without_dropout = True
    leaves_base_alone = True

    def prepare(self, network: nn.Module) -> None:
        freeze_all_but_the_heads(network)

    def check(self, network: nn.Module) -> None:
        if head_parameters(network) and not any(parameter.requires_grad for parameter in network.parameters()):
            raise InputError("method=frozen trains only the output layer, and adapter.targets leaves it out. Add it.")


def freeze_all_but_the_heads(network: nn.Module) -> None:
    for parameter in set(network.parameters()) - head_parameters(network):
        parameter.requires_grad_(False)
