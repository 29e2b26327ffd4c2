"""`trainer.strategy=fsdp`: each rank keeps a slice of every block's frozen matrices, through PyTorch's FSDP2.

FSDP gathers a block from all ranks for each pass through it, and so expects all ranks to make the same passes. Here
they do not: they generate answers of different lengths, score different numbers of batches, and measure the Fisher of
different numbers of examples. So before each gather the ranks tell each other which block they want, and each gives its
slice of all those. A rank that has come to some other collective first goes on giving slices, until no rank wants any.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from perdure.lora.layer import tied_parameters
from perdure.system.errors import RunError

_NO_BLOCK = -1


def shardable(model: nn.Module, blocks: Sequence[nn.Module]) -> set[nn.Parameter]:
    """The blocks' matrices. Biases and norms are small, and a tied weight is also used outside its block."""
    return {p for block in blocks for p in block.parameters() if p.dim() > 1} - tied_parameters(model)


class ShardedBase:
    """The sharded blocks of a model, until `forget`. All ranks must make it together, and add the same blocks."""

    current: "ShardedBase | None" = None

    def __init__(self, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        self._mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        self._request_group: Any = dist.new_group(backend="gloo")  # on the CPU, so that a GPU need not be waited for
        self._slices: list[list[Any]] = []  # for each block, its sharded parameters in the order of FSDP's message
        ShardedBase.current = self

    def add(self, block: Any, parameters: Collection[nn.Parameter]) -> None:
        """Freeze and shard those of `parameters` that the block has. FSDP ignores the rest, and any that come later."""
        from torch.distributed.fsdp import fully_shard

        places = [(module, name) for module, name in _places(block) if getattr(module, name) in parameters]
        if not places:
            return
        whole = [getattr(module, name).requires_grad_(False) for module, name in places]
        ignored = set(block.parameters()) - set(whole)
        fully_shard(block, mesh=self._mesh, reshard_after_forward=True, ignored_params=ignored)
        block.set_custom_all_gather(_Gather(self, len(self._slices)))
        self._slices.append([getattr(module, name) for module, name in places])
        for before, after in zip(whole, self._slices[-1], strict=True):
            vars(after).update(vars(before))

    def exchange(self, wanted: int = _NO_BLOCK, output: Tensor | None = None, own_slice: Tensor | None = None) -> bool:
        """Take part in gathering every block that some rank wants. Returns whether there was any."""
        requests = torch.zeros(dist.get_world_size(), dtype=torch.long)
        requests[dist.get_rank()] = wanted
        dist.all_reduce(requests, group=self._request_group)
        blocks = sorted(set(requests.tolist()) - {_NO_BLOCK})
        for block in blocks:
            if block == wanted:
                _all_gather(output, own_slice, self._mesh.get_group())
            else:
                given = self.message(block)
                _all_gather(given.new_empty(len(requests) * len(given)), given, self._mesh.get_group())
        return bool(blocks)

    def message(self, block: int) -> Tensor:
        """This rank's rows of each matrix, end to end, and padded to as many as the first rank has."""
        parts = []
        for parameter in self._slices[block]:
            own, rows = parameter.to_local().flatten(), -(-len(parameter) // dist.get_world_size())
            parts.append(F.pad(own, (0, rows * parameter.shape[1:].numel() - len(own))))
        return torch.cat(parts)


def wait_for_other_ranks() -> None:
    """Serve the other ranks' gathers until none wants a block. Call it before any collective of another kind."""
    while ShardedBase.current is not None and ShardedBase.current.exchange():
        pass


def is_active() -> bool:
    return ShardedBase.current is not None


def forget() -> None:
    ShardedBase.current = None


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # a DTensor, whose import takes a second


class _Gather:
    """What `set_custom_all_gather` takes."""

    def __init__(self, base: ShardedBase, block: int) -> None:
        self._base, self._block, self._checked = base, block, False

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        if not self._checked and not torch.equal(input_tensor, self._base.message(self._block)):
            raise RunError("This PyTorch lays out a sharded block in a way that perdure does not know. Use ddp.")
        self._checked = True
        self._base.exchange(self._block, output_tensor, input_tensor)


def _all_gather(output: Any, own_slice: Any, group: Any) -> None:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before torch 2.13
    gather(output, own_slice, group=group)


def _places(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Each parameter's module and name, with children before their parent, as FSDP orders them."""
    for child in module.children():
        yield from _places(child)
    yield from ((module, name) for name, _ in module.named_parameters(recurse=False))
