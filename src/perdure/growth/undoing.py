"""Taking a growth back."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from perdure.growth.change import Change
from perdure.models.network import Network

_TABLES = ("_parameters", "_buffers", "_modules")


@contextmanager
def shape_restored(network: Network) -> Iterator[list[Change]]:
    """Afterwards the network has the very modules and tensors that it had, whatever grew within.

    Add each growth's `Change` to the list. The values of the tensors that train are the caller's to restore.
    """
    modules = list(network.modules())
    configs = [config for module in modules if hasattr(config := getattr(module, "config", None), "__dict__")]
    attributes = [(owner, dict(vars(owner))) for owner in (*modules, *configs)]
    tables = [(table, dict(table)) for module in modules for table in (vars(module)[name] for name in _TABLES)]
    lineage, changes = copy.deepcopy(network.lineage), list[Change]()
    yield changes
    for live, before in (*((vars(owner), before) for owner, before in attributes), *tables):
        live.clear()
        live.update(before)
    network.lineage = lineage
    tensors = network.state_dict()
    with torch.no_grad():
        for change in reversed(changes):
            for name in change.moved.values():  # these alone were rewritten in place
                if name in tensors:
                    tensors[name].copy_(change.replaced[name])
