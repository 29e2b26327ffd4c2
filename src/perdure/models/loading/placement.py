"""Taking a loaded model's weights from their file to their device, one at a time: cast, quantised or sharded."""

import ctypes
import platform
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from perdure.models.loading.fingerprint import digest, is_noted, note_digest
from perdure.models.loading.quantized import QuantizedLinear, quantizable_layers
from perdure.models.loading.sharding import ShardedBase, is_sharded, shardable
from perdure.models.loading.stacks import stacks_of
from perdure.models.loading.weight_files import MappedFiles
from perdure.models.network import Placement, running_statistics
from perdure.system import heartbeat

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of malloc.h


@dataclass(frozen=True)
class Storage:
    """How a base's weights are to be held."""

    dtype: torch.dtype
    quantize: str
    placement: Placement


@torch.no_grad()
def place(model: Any, storage: Storage, loaded_as: torch.dtype, missing: Collection[str]) -> None:
    """Cast, quantise or shard a model. A run stores the random `missing` tensors, so those are only cast and moved."""
    made = {parameter for name, parameter in model.named_parameters(remove_duplicate=False) if name in missing}
    placer = _Placer(model, storage, loaded_as, made)
    if storage.placement.device.type == "cpu" and (storage.quantize != "none" or storage.placement.sharded):
        _return_freed_tensors()
    if storage.quantize != "none":
        for path, layer in quantizable_layers(model).items():
            if layer.weight not in made:
                model.set_submodule(path, placer.quantized(layer))
    if storage.placement.sharded:
        base = ShardedBase(storage.placement.device)
        for block in (block for stack in stacks_of(model).values() for block in stack):
            matrices = shardable(model, [block]) - made
            for parameter in matrices:
                placer.move(parameter)
            matrices = {parameter for parameter in matrices if parameter.dtype == storage.dtype}
            base.add(block, matrices)
            for parameter in matrices:
                placer.files.release(parameter)
    for parameter in model.parameters():
        if not is_sharded(parameter):
            placer.move(parameter)
    for buffer in model.buffers():
        upcast = buffer.is_floating_point() and loaded_as != storage.dtype
        buffer.data = buffer.to(storage.placement.device, torch.float32 if upcast else buffer.dtype)
    for config in (getattr(module, "config", None) for module in model.modules()):
        if getattr(config, "dtype", None) == loaded_as:
            config.dtype = storage.dtype  # type: ignore[union-attr]


def _return_freed_tensors() -> None:
    """Have glibc give every block of 1 MB or more back to the system, for the rest of this process.

    By itself it keeps blocks of up to 32 MB on its heap. A weight that is restored or gathered for each pass then
    leaves a hole there, which small tensors pin, until the holes are as large as the memory that was to be saved.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**25)  # or else the heap would shrink and grow with every small tensor


class _Placer:
    def __init__(self, model: Any, storage: Storage, loaded_as: torch.dtype, made: set[nn.Parameter]) -> None:
        self.files = MappedFiles()
        self._storage, self._made, self._converts = storage, made, loaded_as != storage.dtype
        # A BatchNorm's weights must match its float32 statistics, and some architectures name others that need it.
        precise = tuple(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
        self._in_float32 = {p for layer in running_statistics(model) for p in layer.parameters()}
        self._in_float32 |= {p for name, p in model.named_parameters() if any(part in name for part in precise)}

    def move(self, parameter: nn.Parameter) -> None:
        if is_noted(parameter):
            return
        read, dtype = parameter.data, parameter.dtype
        if self._converts and parameter.is_floating_point():
            dtype = torch.float32 if parameter in self._in_float32 else self._storage.dtype
        if parameter not in self._made:
            note_digest(parameter, digest(parameter))
        parameter.data = read.to(self._storage.placement.device).to(dtype)
        if parameter.data_ptr() != read.data_ptr():
            self.files.release(read)
        heartbeat.beat()

    def quantized(self, layer: Any) -> QuantizedLinear:
        storage = self._storage
        quantized = QuantizedLinear(layer, storage.quantize, storage.dtype, storage.placement.device)
        note_digest(quantized.codes, digest(layer.weight))
        note_digest(quantized.scales, b"")
        self.files.release(layer.weight)
        heartbeat.beat()
        return quantized
