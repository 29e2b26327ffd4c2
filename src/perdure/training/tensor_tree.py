"""Nested dicts and lists of tensors and plain values, stored as one safetensors file. Nothing is pickled."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from perdure.results.files import check_format

FORMAT = 1


class DamagedFile(Exception):
    """The file is cut short, or its content is not what was written."""


def map_tensors(tree: Any, function: Callable[[Tensor], Any]) -> Any:
    """A copy of the containers, with `function` applied to each tensor."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, Mapping):
        return {key: map_tensors(value, function) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_tensors(value, function) for value in tree]
        return items if isinstance(tree, list) else tuple(items)
    return tree


def snapshot(tree: Any) -> Any:
    """A copy in main memory that later training cannot change."""
    return map_tensors(tree, lambda tensor: tensor.detach().to("cpu", copy=True).contiguous())


def size_in_bytes(tree: Any) -> int:
    sizes: list[int] = []
    map_tensors(tree, lambda tensor: sizes.append(tensor.nbytes))
    return sum(sizes)


def flat_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    """An ordinary safetensors file of named tensors."""
    return safetensors.torch.save(snapshot(tensors), {"format": "pt"})


def to_bytes(tree: Any) -> bytes:
    tensors: dict[str, Tensor] = {}

    # JSON has neither tuples nor keys other than strings, so every container is tagged.
    def encode(node: Any, path: str) -> Any:
        if isinstance(node, Tensor):
            name = path if path not in tensors else f"{path}#{len(tensors)}"
            tensors[name] = node
            return {"tensor": name}
        if isinstance(node, dict):
            return {"dict": [[encode(k, ""), encode(v, f"{path}/{k}".lstrip("/"))] for k, v in node.items()]}
        if isinstance(node, list | tuple):
            return {type(node).__name__: [encode(value, f"{path}/{i}") for i, value in enumerate(node)]}
        return node

    structure = json.dumps(encode(snapshot(tree), ""))
    header = json.dumps({"format": FORMAT, "sha256": _checksum(structure, tensors), "tree": structure})
    return safetensors.torch.save(tensors, {"perdure": header})


def read(path: Path) -> Any:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["perdure"])
            # Cloned, so that nothing stays mapped to a file that will be replaced.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        version = {"format": header["format"]}
    except (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedFile(str(error)) from None
    check_format(path, version, FORMAT)
    if header.get("sha256") != _checksum(str(header.get("tree")), tensors):
        raise DamagedFile("its checksum does not match")

    def decode(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "tensor":
            return tensors[content]
        if kind == "dict":
            return {decode(key): decode(value) for key, value in content}
        return (tuple if kind == "tuple" else list)(map(decode, content))

    return decode(json.loads(header["tree"]))


def _checksum(structure: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(structure.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
