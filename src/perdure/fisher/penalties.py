"""The three quadratic penalties, without their factor λ/2.

An anchor may be smaller than its parameter, which has grown since: it then stands for the leading block.
The Kronecker penalty and its factors also take a batch of layers, in a first dimension.
"""

import torch
from torch import Tensor

from perdure.fisher.covariance import Covariance
from perdure.fisher.statistics import pad_to


def diagonal_penalty(parameter: Tensor, anchor: Tensor, fisher: Tensor) -> Tensor:
    """Σ F·(θ − θ*)² (Kirkpatrick et al. 2017). Entries added after the anchor was taken are free."""
    return (fisher * (leading(parameter, anchor.shape) - anchor).square()).sum()


def leading(tensor: Tensor, shape: torch.Size) -> Tensor:
    return tensor if tensor.shape == shape else tensor[tuple(map(slice, shape))]


def change_factors(a: Tensor, b: Tensor, scale: float, anchor_a: Tensor, anchor_b: Tensor) -> tuple[Tensor, Tensor]:
    """U [out, r + r*] and V [r + r*, in] with U·V = ΔW = s·B·A − s·B*·A*.

    Written as (B − B*)·A + B*·(A − A*): both terms vanish at the anchor, whereas in the plain difference
    two large terms cancel and leave float32 rounding as the penalty.
    """
    u = torch.cat([b - pad_to(anchor_b, b.shape), anchor_b], dim=-1)
    v = torch.cat([a, leading(a, anchor_a.shape) - anchor_a], dim=-2)
    return scale * u, v


def product_penalty(u: Tensor, v: Tensor, fisher: Tensor) -> Tensor:
    """Σ F ⊙ ΔW², with F [out, in]."""
    return (fisher * (u @ v).square()).sum()


def kronecker_penalty(u: Tensor, v: Tensor, g: Covariance, x: Covariance) -> Tensor:
    """tr(G·ΔW·X·ΔWᵀ) = Σ (UᵀGU) ⊙ (VXVᵀ), with G [out, out] and X [in, in] (Ritter et al. 2018)."""
    return (g.quadratic(u) * x.quadratic(v.mT)).sum()


def dense_kronecker_penalty(change: Tensor, g: Covariance, x: Covariance) -> Tensor:
    """The same for a whole ΔW [out, in], of a layer that trains without LoRA."""
    return g.squares(change @ x.root).sum() + g.squares(change) @ x.rest
