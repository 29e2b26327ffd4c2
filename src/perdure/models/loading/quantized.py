"""Frozen linear layers whose weights are stored in four or eight bits, by bitsandbytes' kernels.

Only the weights are quantised. LLM.int8() also quantises the activations, and picks its outlier columns from the whole
batch, so a row's output would depend on the other rows. The Fisher needs each example's own gradient.
"""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from perdure.lora.layer import is_transposed, tied_parameters
from perdure.system.errors import import_extra

_BLOCK = 64  # nf4 weights that share a scale, as in QLoRA (Dettmers et al. 2023)
_CHUNK = 2**20  # weights that are quantised at a time, as the CPU's kernels make several float32 copies
#: With the scales.
BYTES_A_WEIGHT = {"nf4": 1 / 2 + 4 / _BLOCK, "int8": 1.0}


def kernels(kind: str) -> Any:
    # On some CPUs its import warns of a missing kernel for 4-bit products, which these layers do not use.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    return import_extra("bitsandbytes", "quantize", f"model.quantize={kind}").functional


class QuantizedLinear(nn.Linear):
    """Stands in for an `nn.Linear`, or for GPT-2's `Conv1D`. Its weight is restored for each product, and not kept."""

    def __init__(self, layer: Any, kind: str, dtype: torch.dtype, device: torch.device) -> None:
        """`kind` is "nf4" or "int8". It computes in `dtype`."""
        nn.Module.__init__(self)
        self.kind, self.weight_dtype, self.stores_transposed = kind, dtype, is_transposed(layer)
        weight = layer.weight.detach().T if self.stores_transposed else layer.weight.detach()
        self.out_features, self.in_features = weight.shape
        codes, scales = _to_nf4(weight, device) if kind == "nf4" else _to_int8(weight, device)
        self.codes, self.scales = nn.Parameter(codes, requires_grad=False), nn.Parameter(scales, requires_grad=False)
        self.bias = layer.bias
        self.train(layer.training)

    def forward(self, input: Tensor) -> Tensor:
        return _Product.apply(input, self.bias, self)

    def restored(self, dtype: torch.dtype) -> Tensor:
        """The dequantised weight, as [out, in]."""
        functional = kernels(self.kind)
        if self.kind == "int8":
            return functional.int8_vectorwise_dequant(self.codes, self.scales).to(dtype)
        shape = torch.Size((len(self.scales), _BLOCK))
        state = functional.QuantState(self.scales, shape, blocksize=_BLOCK, quant_type="nf4", dtype=dtype)
        flat = functional.dequantize_4bit(self.codes, state).flatten()
        return flat[: self.out_features * self.in_features].view(self.out_features, self.in_features)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The dequantised weight in the replaced layer's layout, for models that read it and do not call it."""
        weight = self.restored(self.weight_dtype)
        return weight.T if self.stores_transposed else weight

    def unquantized(self) -> nn.Module:
        """The kind of layer that it replaced, with the weight that it computes with."""
        from transformers.pytorch_utils import Conv1D

        with torch.device("meta"):
            sizes = self.in_features, self.out_features
            layer = Conv1D(*reversed(sizes)) if self.stores_transposed else nn.Linear(*sizes)
        layer.weight, layer.bias = nn.Parameter(self.weight.contiguous(), requires_grad=False), self.bias
        return layer.train(self.training)


class _Product(torch.autograd.Function):
    """x·Wᵀ + b. Autograd would keep every layer's restored W until the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, bias: Tensor | None, layer: QuantizedLinear) -> Tensor:
        context.layer = layer
        return F.linear(x, layer.restored(layer.weight_dtype), bias)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        g, (of_x, of_bias, _) = upstream[0], context.needs_input_grad
        return (
            g @ context.layer.restored(g.dtype) if of_x else None,
            g.reshape(-1, g.shape[-1]).sum(0) if of_bias else None,
            None,
        )


def _to_nf4(weight: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Two codes to a byte, and the largest magnitude in each block."""
    codes, scales = [], []
    for chunk in weight.flatten().split(_CHUNK):
        padded = F.pad(chunk.to(device).float(), (0, -len(chunk) % _BLOCK))
        packed, state = kernels("nf4").quantize_4bit(padded, blocksize=_BLOCK, quant_type="nf4")
        codes.append(packed)
        scales.append(state.absmax)
    return torch.cat(codes), torch.cat(scales)


def _to_int8(weight: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """A code for each weight, and the largest magnitude in each row. On the CPU, as CUDA's kernel wants float16."""
    chunks = weight.split(max(1, _CHUNK // weight.shape[1]))
    codes, scales, _ = zip(*(kernels("int8").int8_vectorwise_quant(chunk.float()) for chunk in chunks), strict=True)
    return torch.cat(codes).to(device), torch.cat(scales).to(device)


def quantizable_layers(model: Any) -> dict[str, Any]:
    """The linear layers by path, less the output layer, where errors cost most, tied layers and subclasses."""
    output, tied = model.get_output_embeddings(), tied_parameters(model)
    return {
        path: layer
        for path, layer in model.named_modules()
        if (type(layer) is nn.Linear or is_transposed(layer)) and layer is not output and layer.weight not in tied
    }


def unquantize(model: nn.Module) -> None:
    for path, layer in list(model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            model.set_submodule(path, layer.unquantized())


def sizes_of_parameters(model: nn.Module) -> dict[str, int]:
    """How many numbers each parameter stands for, so that a quantised model is counted as the same size."""
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    for path, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear):
            sizes |= {f"{path}.codes": layer.in_features * layer.out_features, f"{path}.scales": 0}
    return sizes
