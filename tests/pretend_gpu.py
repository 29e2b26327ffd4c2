"""A GPU that is not there. Its tensors are computed on the CPU, and raise wherever CUDA's would.

A tensor is on it if its storage carries a mark. It knows CUDA's rules for devices, and none of its kernels.
"""

from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from perdure.distributed import hardware

# Its type is the CPU's, so that Lightning and autocast need no stand-ins. The number tells the two apart.
DEVICE = torch.device("cpu", 1)

_ACROSS_DEVICES = {
    *("copy_", "__set__", "_has_compatible_shallow_copy_type", "is_set_to", "backward", "grad"),
    *("view_as", "expand_as", "reshape_as", "is_same_size"),
}
_TAKES_NO_SCALARS = {"stack", "cat", "equal"}  # others take a number that is on the CPU
_NOT_DETERMINISTIC = ("upsample_bicubic2d_backward", "_adaptive_avg_pool2d_backward", "grid_sampler_2d_backward")


class DeviceError(RuntimeError):
    pass


class _Generator(torch.Generator):
    def __init__(self, device="cpu"):
        self.is_on_it = torch.device(device) == DEVICE


def is_on_it(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_pretend_gpu", False)


def _put(tensors, on_it):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(tensors):
            tensor.untyped_storage().on_pretend_gpu = on_it
    return tensors


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, to_it):
        context.to_it = to_it
        return _put(tensor.clone(), to_it)

    @staticmethod
    def backward(context, gradient):
        return _put(gradient.clone(), not context.to_it), None


def _moved(tensor, to_it):
    return tensor if is_on_it(tensor) == to_it else _Move.apply(tensor, to_it)


def _to(tensor, *args, copy=False, **kwargs):
    like = args[0] if args and isinstance(args[0], Tensor) else None
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return tensor.to(*args, **kwargs)
    to_it = is_on_it(like) if like is not None else is_on_it(tensor) if device is None else device == DEVICE
    return _moved(_put(tensor.to(dtype=dtype, copy=copy), is_on_it(tensor)), to_it)


def _check_indexing(name, tensor, index, *value):
    indices = [one for one in _tensors(index) if one.dim()]
    if not is_on_it(tensor) and any(map(is_on_it, indices)):
        raise DeviceError(f"{name}: indices should be either on cpu or on the same device as the indexed tensor")
    if indices and any(one.dim() and is_on_it(one) != is_on_it(tensor) for one in _tensors(value)):
        raise DeviceError(f"{name}: Expected all tensors to be on the same device")


class _Rules(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name in ("to", "type_as"):
            return _to(*args, **kwargs)
        if name == "cpu":
            return _moved(args[0], False)
        given = _tensors((args, kwargs))
        on_it = any(map(is_on_it, given))
        if on_it and name == "__get__" and func.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if func.__self__.__name__ == "device" else False
        if on_it and name in ("numpy", "__array__"):
            raise DeviceError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first")
        if name in _ACROSS_DEVICES:
            return func(*args, **kwargs)
        if name in ("__getitem__", "__setitem__", "index_put", "index_put_"):
            _check_indexing(name, *args[:3])
            on_it = is_on_it(args[0])
        elif on_it:
            writes_to = given[0] if name.endswith("_") and (name.startswith("__i") or name[-2] != "_") else None
            if any(not is_on_it(t) and (t.dim() or name in _TAKES_NO_SCALARS or t is writes_to) for t in given):
                raise DeviceError(f"{name}: Expected all tensors to be on the same device")
        if kwargs.get("device") is not None:
            on_it = torch.device(kwargs["device"]) == DEVICE
            if name in ("as_tensor", "asarray"):  # which may share their argument's memory
                return _moved(func(*args, **kwargs | {"device": None}), on_it)
        if (generator := kwargs.get("generator")) is not None and on_it != getattr(generator, "is_on_it", False):
            raise DeviceError(f"{name}: Expected the generator to be on the tensor's device")
        result = func(*args, **kwargs)
        return _put(result, on_it) if on_it or "device" in kwargs else result


class _Gradients(TorchDispatchMode):
    """Autograd's own operations pass no Python function."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        on_it = any(map(is_on_it, _tensors((args, kwargs))))
        name = func.__name__.partition(".")[0]
        if on_it and name in _NOT_DETERMINISTIC and torch.are_deterministic_algorithms_enabled():
            raise DeviceError(f"{name} does not have a deterministic implementation")
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
        return _put(result, True) if on_it and name != "copy_" else result


@contextmanager
def pretend_gpu():
    """Within it, perdure takes this for the machine's GPU."""
    run_backward = torch.autograd._engine_run_backward

    def with_rules(*args, **kwargs):
        with _Rules(), _Gradients():
            return run_backward(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, _Rules():
        patch.setattr(torch.autograd, "_engine_run_backward", with_rules)
        patch.setattr(torch, "Generator", _Generator)
        # It would note a tensor's device within an operation, where the rules are off.
        patch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", lambda tensor: None)
        patch.setattr(hardware.Hardware, "device", lambda self: DEVICE)
        patch.setattr(hardware.Hardware, "kernels", lambda self, device: hardware._DETERMINISTIC)
        yield
