"""A feed-forward layer of experts (Shazeer et al. 2017), and projections whose weights may be ternary."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class WeightMatrix(nn.Module):
    """y = W·x. Not an nn.Linear, which LoRA would wrap and whose rows the Fisher would take for examples."""

    def __init__(self, inputs: int, outputs: int, ternary: bool, std: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) * std)
        self.ternary = ternary

    def effective_weight(self) -> Tensor:
        """If ternary, −s, 0 or +s, with s the row's mean |w| (after Ma et al. 2024).

        The gradient passes straight through the rounding (Bengio et al. 2013).
        """
        if not self.ternary:
            return self.weight
        latent = self.weight.detach()
        # In float64, so that the columns which growth adds leave the scale the same to the bit.
        scale = latent.abs().mean(1, keepdim=True, dtype=torch.float64).to(latent.dtype)
        return (latent / scale.clamp_min(1e-12)).round().clamp(-1, 1) * scale + (self.weight - latent)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.effective_weight())


class Expert(nn.Module):
    def __init__(self, size: int, hidden: int, ternary: bool, std: float) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (WeightMatrix(size, hidden, ternary, std) for _ in range(2))
        self.down_proj = WeightMatrix(hidden, size, ternary, std)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.Module):
    """Each token goes through its `top_k` experts alone, weighted by the router's softmax over those."""

    def __init__(self, size: int, hidden: int, experts: int, top_k: int, ternary: bool, std: float) -> None:
        super().__init__()
        self.router = WeightMatrix(size, experts, False, std)
        self.experts = nn.ModuleList(Expert(size, hidden, ternary, std) for _ in range(experts))
        self.top_k = top_k

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        logits, chosen = self.router(tokens).float().topk(self.top_k)
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        # An expert without tokens is still called, so that it has a gradient on every rank.
        queues = tokens.index_select(0, order // self.top_k).split(counts)
        answers = torch.cat([expert(queue) for expert, queue in zip(self.experts, queues, strict=True)])
        in_place = answers.index_select(0, order.argsort()).unflatten(0, chosen.shape)
        return (in_place * logits.softmax(-1).unsqueeze(-1)).sum(1).to(x.dtype).view_as(x)


def shares(logits: Tensor, top_k: int) -> Tensor:
    """[experts]: each one's share of all the choices that these tokens make. `logits` is [tokens, experts]."""
    return logits.topk(top_k).indices.flatten().bincount(minlength=logits.shape[1]) / (top_k * len(logits))


def balance_loss(logits: Tensor, top_k: int) -> Tensor:
    """E·Σₑ shareₑ·(mean probability)ₑ (Fedus et al. 2022), which is 1 when the load is even."""
    return logits.shape[1] * (shares(logits, top_k) * logits.float().softmax(-1).mean(0)).sum()
