"""Growing someone's own module in depth or width, by looking at it as the backbone of a `Network`."""

from collections.abc import Mapping
from itertools import pairwise

from torch import Tensor, nn

from perdure.lora.layer import LoRALayer, is_linear
from perdure.models.hf.network import HubNetwork
from perdure.models.mlp import LayeredNetwork
from perdure.models.network import Network

_KEEP_THE_SIGN = (nn.ReLU, nn.Dropout, nn.Identity)
_UNIT_BY_UNIT = (*_KEEP_THE_SIGN, nn.GELU, nn.SiLU, nn.ELU, nn.LeakyReLU, nn.Tanh, nn.Sigmoid)


def as_network(module: nn.Module) -> Network:
    """`module` itself if it is one; or else a view of it that serves only to grow it."""
    if isinstance(module, Network):
        return module
    return _Transformer(module, "", 0) if hasattr(module, "config") else _Sequentials(module, 0)


class _OnlyForGrowth(Network):
    def features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        raise TypeError("Its owner computes with this module.")

    def default_targets(self) -> list[str]:
        return []


class _Transformer(_OnlyForGrowth, HubNetwork):
    pass


class _Sequentials(_OnlyForGrowth, LayeredNetwork):
    """Only an `nn.Sequential` says which of its layers feeds which."""

    def _pairs(self) -> list[tuple[str, str, list[nn.Module]]]:
        """The paths of two linear layers that have only activations and dropout between them, and those modules."""
        found = []
        for path, chain in self.named_modules():
            members = list(chain._modules.items()) if isinstance(chain, nn.Sequential) else []
            linear = [at for at, (_, m) in enumerate(members) if m and (isinstance(m, LoRALayer) or is_linear(m))]
            for first, second in pairwise(linear):
                between = [module for _, module in members[first + 1 : second] if module]
                if all(isinstance(module, _UNIT_BY_UNIT) for module in between):
                    found.append((f"{path}.{members[first][0]}", f"{path}.{members[second][0]}", between))
        return found

    def hidden_layers(self) -> list[tuple[list[str], list[str]]]:
        return [([producer], [consumer]) for producer, consumer, _ in self._pairs()]

    def ends_in_relu(self) -> bool:
        between = [module for *_, modules in self._pairs()[-1:] for module in modules]
        return all(isinstance(m, _KEEP_THE_SIGN) for m in between) and any(isinstance(m, nn.ReLU) for m in between)

    def insert_layer(self, layer: nn.Module, place: str | None) -> str:
        """Always last, and under a new name, so that no old tensor changes its own."""
        path, _, consumer = self._pairs()[-1][1].rpartition(".")
        members = self.get_submodule(path)._modules
        name, names = f"inserted_{len(members)}", list(members)
        members |= {name: layer, f"{name}_relu": nn.ReLU()}
        for later in names[names.index(consumer) :]:
            members[later] = members.pop(later)
        return f"{path}.{name}"
