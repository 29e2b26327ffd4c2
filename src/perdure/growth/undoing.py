"""Taking a growth back."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from perdure.models.network import Network

_TABLES = ("_parameters", "_buffers", "_modules")


@contextmanager
def shape_restored(network: nn.Module) -> Iterator[None]:
    """Afterwards the network has the very modules and tensors that it had, whatever grew within.

    If it has also trained, the values of the tensors that train are the caller's to restore.
    """
    modules = list(network.modules())
    configs = [config for module in modules if hasattr(config := getattr(module, "config", None), "__dict__")]
    tables = [vars(owner) for owner in (*modules, *configs)]
    tables += [vars(module)[name] for module in modules for name in _TABLES]
    copies = [dict(table) for table in tables]
    # The only old tensors that a growth rewrites in place are norms, in a block that ends with one.
    norms = {p: p.detach().clone() for one in modules if isinstance(one, nn.LayerNorm) for p in one.parameters()}
    if isinstance(network, Network):
        network.lineage = copy.deepcopy(network.lineage)
    yield
    for table, before in zip(tables, copies, strict=True):
        table.clear()
        table.update(before)
    with torch.no_grad():
        for parameter, value in norms.items():
            parameter.copy_(value)
