"""A network's history of growth in depth and width, from which its shape can be rebuilt."""

from collections.abc import Iterable, Mapping
from typing import Any

from perdure.errors import InputError
from perdure.growth.change import Change
from perdure.growth.deeper import deepen
from perdure.growth.wider import widen
from perdure.models.network import Network

_OPERATIONS: dict[str, Any] = {"depth": deepen, "width": widen}


def apply(network: Network, step: Mapping[str, Any]) -> Change:
    """`step` is an operation's `kind` and its arguments. It is stored, so neither may change its meaning."""
    arguments = dict(step)
    if arguments.get("kind") not in _OPERATIONS:
        raise InputError(f"This perdure does not know the growth {step}. Upgrade it.")
    change: Change = _OPERATIONS[arguments.pop("kind")](network, **arguments)
    network.history.append(dict(step))
    network.frozen_base -= change.replaced.keys()  # these differ from the base model, so they must be stored
    return change


def rebuild(network: Network, history: Iterable[Mapping[str, Any]]) -> None:
    """Give an ungrown network the shape that it had, ready for its stored weights."""
    for step in history:
        apply(network, step)
