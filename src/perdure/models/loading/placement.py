"""Taking a transformers model's weights from their file to their device, one at a time: cast, quantised or sharded."""

import copy
import ctypes
import platform
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from perdure.models.loading.fingerprint import digest, is_noted, note_digest
from perdure.models.loading.quantized import QuantizedLinear, quantizable_layers
from perdure.models.loading.sharding import ShardedBase, is_sharded, shardable
from perdure.models.loading.stacks import stacks_of
from perdure.models.loading.weight_files import MappedFiles
from perdure.models.network import Placement, running_statistics
from perdure.system import heartbeat
from perdure.system.warning_log import warn

Loaded = tuple[Any, set[str]]  # a model, and the names of the tensors that its files lack
Read = Callable[[torch.dtype], Loaded]
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of malloc.h


@dataclass(frozen=True)
class Storage:
    """How a base's weights are to be held."""

    dtype: torch.dtype
    quantize: str
    placement: Placement


def chosen_dtype(setting: str, own: torch.dtype | None, source: str) -> torch.dtype:
    """What `model.dtype` means for a model that was saved in `own`."""
    if setting != "auto":
        return getattr(torch, setting)
    if own == torch.float16:
        warn(f"{source} is stored in float16, in which gradients underflow. model.dtype=auto takes it as bfloat16.")
    return torch.bfloat16 if own in (torch.float16, torch.bfloat16) else torch.float32


def load(read: Read, stored: torch.dtype | None, storage: Storage, from_config: Callable[[Any], Any]) -> Loaded:
    """Load a model and place its weights. `read` has transformers load it in a dtype; its files hold `stored`.

    transformers maps a file into memory and copies nothing, if it is asked for the dtype that the file has. Asked for
    another, it converts the whole model on the host. So any converting is done here, a tensor at a time.
    """
    loaded_as, random_state = stored or storage.dtype, torch.get_rng_state()
    model, missing = read(loaded_as)
    if missing and loaded_as != storage.dtype == torch.float32:  # they must be drawn as on any other device
        torch.set_rng_state(random_state)
        model, missing = read(loaded_as := torch.float32)
    if loaded_as not in (storage.dtype, torch.float32):
        _recompute_buffers(model, from_config)
    _place(model, storage, loaded_as, missing)
    return model, missing


def _recompute_buffers(model: Any, from_config: Callable[[Any], Any]) -> None:
    """Recompute unstored buffers, such as Gemma's embedding scale, which loading rounded to the files' dtype."""

    def without_storage(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(without_storage):
        exact = from_config(copy.deepcopy(model.config))
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name not in stored and buffer.is_floating_point():
            buffer.data = exact.get_buffer(name)


@torch.no_grad()
def _place(model: Any, storage: Storage, loaded_as: torch.dtype, missing: Collection[str]) -> None:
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
