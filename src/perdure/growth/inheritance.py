"""A Fisher for new weights. Earlier tasks never measured them, so without one they would be free to undo those."""

from typing import Any

import torch
from torch import Tensor, nn

from perdure.fisher.covariance import Covariance, pulled_back
from perdure.fisher.elastic import KRONECKER_PARTS, ElasticWeights, anchored_names
from perdure.fisher.statistics import pad_to
from perdure.growth.change import Change
from perdure.lora.layer import LoRALayer, is_linear, is_transposed


@torch.no_grad()
def inherited(term: ElasticWeights, network: nn.Module, change: Change, space: str) -> ElasticWeights:
    """Extend the Fisher and anchors in `term` to the grown network. New weights are anchored where they start."""
    grown = _GrownFisher(ElasticWeights(dict(term.fisher), dict(term.anchor)), network, change.inherit, space)
    if not term.fisher:
        return grown.term
    for path, source in change.columns.items():
        grown.add_inputs(path, source)
    for path, source in change.rows.items():
        grown.add_outputs(path, source)
    if change.fresh:
        grown.make_fresh(change)
    if change.inherit:
        for path, consumers in change.inserted.items():
            grown.pull_back(path, consumers)
        for path, source_block in change.copied.items():
            grown.copy_block(path, source_block)
    for new, old in change.moved.items():
        if old in term.anchor:
            grown.fisher[f"{new}/diagonal"], grown.anchor[new] = term.fisher[f"{old}/diagonal"], term.anchor[old]
            grown.anchor[old] = network.get_parameter(old).detach().clone()
    for name in anchored_names(grown.fisher, network):
        grown.anchor.setdefault(name, network.get_parameter(name).detach().clone())
    return grown.term


class _GrownFisher:
    def __init__(self, term: ElasticWeights, network: nn.Module, factor: float, space: str) -> None:
        self.term, self.fisher, self.anchor = term, term.fisher, term.anchor
        self.network, self.factor, self.space = network, factor, space

    def add_inputs(self, path: str, source: Tensor) -> None:
        """A new input carries the same signal as the one that it copies, so this is exact."""
        for key in (".weight/diagonal", ".lora_A/diagonal", "/product"):
            _extend(self.fisher, path + key, 1, lambda old: self.factor * old[:, source])
        _extend(self.fisher, f"{path}/x_root", 0, lambda old: self.factor**0.5 * old[source])
        _extend(self.fisher, f"{path}/x_rest", 0, lambda old: self.factor * old[source])
        for name in {f"{path}.weight", f"{path}.lora_A"} & self.anchor.keys():
            now = self.network.get_parameter(name)[: len(self.anchor[name]), -len(source) :]
            self.anchor[name] = torch.cat([self.anchor[name], now], dim=1)

    def add_outputs(self, path: str, source: Tensor) -> None:
        """A new unit is taken to matter as much as the one that it copies, but in a way of its own."""
        for key in (".weight/diagonal", ".bias/diagonal", ".lora_B/diagonal", "/product"):
            _extend(self.fisher, path + key, 0, lambda old: self.factor * old[source])
        if f"{path}/g_root" in self.fisher:
            diagonal = self.term.covariance(path, "g").diagonal()
            _extend(self.fisher, f"{path}/g_root", 0, lambda old: torch.zeros_like(old[source]))
            _extend(self.fisher, f"{path}/g_rest", 0, lambda old: self.factor * diagonal[source])
        for name in ("weight", "bias", "lora_B"):
            _extend(self.anchor, f"{path}.{name}", 0, lambda old: old[source])

    def make_fresh(self, change: Change) -> None:
        """Units that are no copies get the Fisher of an average one. Their incoming weights are anchored at zero, where
        they do not answer the earlier tasks' inputs at all.
        """
        # An earlier task's head that does not train will never read them.
        heard = [path for path in change.columns if self.network.get_parameter(f"{path}.weight").requires_grad]
        factor = self.factor if any(f"{path}.weight" in self.anchor for path in heard) else 0
        for path, source in change.columns.items():
            if (fisher := self.fisher.get(f"{path}.weight/diagonal")) is not None:
                fisher[:, -len(source) :] = factor * fisher[:, : -len(source)].mean(1, keepdim=True)
            self._make_average(path, "x", len(source), factor)
        for path, source in change.rows.items():
            for name in {f"{path}.weight", f"{path}.bias"} & self.anchor.keys():
                self.anchor[name][-len(source) :] = 0
                if (fisher := self.fisher.get(f"{name}/diagonal")) is not None:
                    fisher[-len(source) :] = factor * fisher[: -len(source)].mean(0)
            self._make_average(path, "g", len(source), factor)

    def _make_average(self, path: str, side: str, units: int, factor: float) -> None:
        """The last `units` of a Kronecker factor get the others' mean diagonal, and are correlated with none."""
        if f"{path}/g_root" in self.fisher:
            covariance = self.term.covariance(path, side)
            covariance.rest[-units:] = factor * covariance.diagonal()[:-units].mean()
            covariance.root[-units:] = 0

    def pull_back(self, path: str, consumers: list[str]) -> None:
        """An identity layer sees the inputs X of the layer W that it feeds, and the gradients Wᵀ·G·W.

        Those have no more directions than W has outputs. But its ReLU mutes other units for each example, so
        changes that would cancel in W do not: the diagonal is added once more, to leave no direction free.
        """
        weights: dict[str, Any] = {name: self.network.get_submodule(name).weight for name in consumers}
        known = {name: found for name in consumers if (found := self._entrywise(name)) is not None}
        if known and f"{consumers[0]}/g_root" in self.fisher:
            g = pulled_back(self.term.covariance(consumers[0], "g"), weights[consumers[0]].float())
            self._set_kronecker(path, consumers[0], Covariance(g.root, g.rest + g.diagonal()))
            self._set_diagonal(f"{path}.bias", g.diagonal())
        elif known:
            squares = {name: weights[name].float().square().T for name in known}
            self._set_entrywise(path, torch.stack([squares[name] @ known[name] for name in known]).sum(0))
            if biases := [squares[n] @ self.fisher[k] for n in known if (k := f"{n}.bias/diagonal") in self.fisher]:
                self._set_diagonal(f"{path}.bias", torch.stack(biases).sum(0))
        self._level(path, like="")

    def copy_block(self, path: str, source: str) -> None:
        block = self.network.get_submodule(path)
        for name, layer in _layers(block).items():
            new, old = f"{path}.{name}", f"{source}.{name}"
            if f"{old}/g_root" in self.fisher:
                self._set_kronecker(new, old, self.term.covariance(old, "g"))
            elif isinstance(layer, LoRALayer) and f"{old}.lora_A/diagonal" in self.fisher:
                continue  # the same factors, which are copied below
            elif (entrywise := self._entrywise(old)) is not None:
                self._set_entrywise(new, entrywise)
        for name, parameter in block.named_parameters():
            old_fisher = self.fisher.get(f"{source}.{name}/diagonal")
            if old_fisher is not None and not self._covered(f"{path}.{name}"):
                self._set_diagonal(f"{path}.{name}", pad_to(old_fisher, parameter.shape))
        self._level(path, like=source)

    def _level(self, path: str, like: str) -> None:
        """Give weights that had no Fisher to inherit, such as a projection without LoRA, the mean of the others."""
        for scope in dict.fromkeys([like, ""]):
            layers = (f"{scope}.{name}".lstrip(".") for name in _layers(self.network.get_submodule(scope)))
            others = (name for name in layers if not f"{name}.".startswith(f"{path}."))
            if means := [found.mean() for name in others if (found := self._entrywise(name)) is not None]:
                break
        else:
            return
        level, part = torch.stack(means).mean(), self.network.get_submodule(path)
        for name, layer in _layers(part).items():
            own = f"{path}.{name}".rstrip(".")
            if isinstance(layer, LoRALayer) and not self._covered(f"{own}.lora_B"):
                self._set_entrywise(own, level.expand(layer.out_features, layer.in_features))
        for name, parameter in part.named_parameters(path):
            if not self._covered(name):
                self._set_diagonal(name, level.expand(parameter.shape))

    def _covered(self, parameter: str) -> bool:
        layer, _, kind = parameter.rpartition(".")
        whole = f"{layer}/g_root" in self.fisher or f"{layer}/product" in self.fisher
        return f"{parameter}/diagonal" in self.fisher or (whole and kind != "bias")

    def _entrywise(self, path: str) -> Tensor | None:
        """[out, in]: the diagonal Fisher of a layer's whole weight, from whichever form it is stored in."""
        layer = self.network.get_submodule(path)
        if f"{path}/g_root" in self.fisher:
            return torch.outer(*(self.term.covariance(path, side).diagonal() for side in "gx"))
        if (found := self.fisher.get(f"{path}.weight/diagonal")) is not None:
            return found.T if is_transposed(layer) else found
        if isinstance(layer, LoRALayer) and f"{path}.lora_A/diagonal" in self.fisher:
            # If F = g·xᵀ, then F_B's rows add up in proportion to g, and F_A's columns to s²·(Σ B²·g)·x.
            g, x = self.fisher[f"{path}.lora_B/diagonal"].sum(1), self.fisher[f"{path}.lora_A/diagonal"].sum(0)
            gain = layer.scale**2 * self.anchor[f"{path}.lora_B"].square().sum(1) @ g
            return torch.outer(g, x) / gain if gain > 0 else None
        return self.fisher.get(f"{path}/product")

    def _set_kronecker(self, path: str, source: str, g: Covariance) -> None:
        self.fisher |= {f"{path}/{part}": self.fisher[f"{source}/{part}"] for part in KRONECKER_PARTS}
        self.fisher |= {f"{path}/g_root": self.factor**0.5 * g.root, f"{path}/g_rest": self.factor * g.rest}

    def _set_entrywise(self, path: str, fisher: Tensor) -> None:
        layer = self.network.get_submodule(path)
        if not isinstance(layer, LoRALayer):
            self._set_diagonal(f"{path}.weight", fisher.T if is_transposed(layer) else fisher)
        elif self.space == "factors":
            self._set_diagonal(f"{path}.lora_A", layer.scale**2 * layer.lora_B.square().T @ fisher)
            self._set_diagonal(f"{path}.lora_B", layer.scale**2 * fisher @ layer.lora_A.square().T)
        else:
            self.fisher[f"{path}/product"] = self.factor * fisher

    def _set_diagonal(self, name: str, fisher: Tensor) -> None:
        parameter = dict(self.network.named_parameters()).get(name)
        if parameter is not None and parameter.requires_grad:
            self.fisher[f"{name}/diagonal"] = (self.factor * fisher).contiguous()


def _layers(module: nn.Module) -> dict[str, nn.Module]:
    found = {name: layer for name, layer in module.named_modules() if isinstance(layer, LoRALayer) or is_linear(layer)}
    return {name: layer for name, layer in found.items() if name.rpartition(".")[2] != "base"}


def _extend(tensors: dict[str, Tensor], key: str, dim: int, more: Any) -> None:
    if key in tensors:
        tensors[key] = torch.cat([tensors[key], more(tensors[key])], dim)
