"""A stored Fisher in another space."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from perdure.fisher.covariance import Covariance
from perdure.fisher.layers import as_weight, weight_name
from perdure.fisher.statistics import add_statistics
from perdure.lora.layer import LoRALayer


@torch.no_grad()
def as_factors(fisher: Mapping[str, Tensor], network: nn.Module, anchor: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The diagonal, over A and B, of the curvature that a product or Kronecker penalty has at its anchor.

    Kronecker:  F_A = s²·diag(BᵀGB) ⊗ diag(X),  F_B = s²·diag(G) ⊗ diag(AXAᵀ).
    Product:    F_A = s²·(B²)ᵀ·F,               F_B = s²·F·(A²)ᵀ.
    A layer without LoRA gets diag(G) ⊗ diag(X).
    """
    converted = {}
    for key, value in fisher.items():
        name, _, kind = key.rpartition("/")
        if kind not in ("product", "g_root"):
            continue
        layer = network.get_submodule(name)
        if kind == "g_root":
            g, x = (Covariance(fisher[f"{name}/{side}_root"], fisher[f"{name}/{side}_rest"]) for side in "gx")
        if not isinstance(layer, LoRALayer):
            whole = g.diagonal().outer(x.diagonal())
            converted[f"{weight_name(name)}/diagonal"] = as_weight(layer, whole).contiguous()
            continue
        a, b = anchor[f"{name}.lora_A"], anchor[f"{name}.lora_B"]
        if kind == "product":
            of_a, of_b = b.square().T @ value, value @ a.square().T
        else:
            of_a, of_b = g.squares(b).outer(x.diagonal()), g.diagonal().outer(x.squares(a.T))
        converted |= {
            f"{name}.lora_A/diagonal": layer.scale**2 * of_a,
            f"{name}.lora_B/diagonal": layer.scale**2 * of_b,
        }
    return add_statistics({key: value for key, value in fisher.items() if key.endswith("/diagonal")}, converted)
