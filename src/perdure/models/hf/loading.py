"""Loading a Hugging Face model's weights once, in the form that they will have."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from perdure.models.loading.placement import Storage, place
from perdure.system.warning_log import warn

Loaded = tuple[Any, set[str]]  # a model, and the names of the tensors that its files lack
Read = Callable[[torch.dtype], Loaded]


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
    place(model, storage, loaded_as, missing)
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
