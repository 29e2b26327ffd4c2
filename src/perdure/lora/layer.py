"""The LoRA layer (Hu et al. 2021): y = base(x) + s·B·A·x."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from perdure.system.errors import InputError, check_range

_GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "in_channels", "out_channels")


def is_transposed(module: nn.Module) -> bool:
    """Whether this is GPT-2's Conv1D, a linear layer that stores its weight as [in, out].

    Args:
        module: Any module.
    """
    # Matched by name, so that this package does not import transformers.
    return (type(module).__name__ == "Conv1D" and hasattr(module, "nf")) or vars(module).get("stores_transposed", False)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def is_convolution(module: nn.Module) -> bool:
    """Whether this is a linear map of patches. One with groups, or that standardises or pads in its own way, is not."""
    return isinstance(module, nn.Conv2d) and module.groups == 1 and type(module).forward is nn.Conv2d.forward


def is_adaptable(module: nn.Module) -> bool:
    """Whether LoRA can wrap it: a linear layer, or a convolution that is a linear map of patches.

    Args:
        module: Any module.
    """
    return is_linear(module) or is_convolution(module)


def tied_parameters(model: nn.Module) -> set[Tensor]:
    """The parameters that a model uses in more than one place, as an output layer may use the embedding."""
    owners = Counter[Tensor](parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return {parameter for parameter, count in owners.items() if count > 1}


def matrix_shape(weight: Tensor, transposed: bool) -> tuple[int, int]:
    """[out, in] of a linear layer's weight, or of a convolution's as a map of patches."""
    rows, columns = len(weight), weight.shape[1:].numel()
    return (columns, rows) if transposed else (rows, columns)


def patches(convolution: nn.Conv2d, x: Tensor) -> Tensor:
    """[examples, positions, channels × kernel height × kernel width]: what its flattened weight is multiplied by."""
    mode = "constant" if convolution.padding_mode == "zeros" else convolution.padding_mode
    padded = F.pad(x, convolution._reversed_padding_repeated_twice, mode)
    return F.unfold(padded, convolution.kernel_size, convolution.dilation, 0, convolution.stride).mT


def check_settings(rank: int, alpha: float, dropout: float) -> None:
    check_range("adapter.rank", rank, at_least=1)
    check_range("adapter.alpha", alpha, above=0)
    check_range("adapter.dropout", dropout, at_least=0, below=1)


class LoRALayer(nn.Module):
    """A frozen linear layer plus a trainable update s·B·A, with A [rank, in] and B [out, rank].

    The scale s is alpha/rank, or alpha/√rank with `rslora` (Kalajdzievski 2023). B starts at zero, so the
    layer starts equal to its base. A and B are float32 when the base has less precision than that.
    A convolution is taken as a linear layer on patches, so there "in" is channels × kernel height × kernel width.

    `keep` sets the update aside as frozen ranks, which go on acting, and a new one trains beside them.

    Args:
        base: An `nn.Linear`, GPT-2's `Conv1D`, or an `nn.Conv2d` without groups. It is frozen.
        rank: The rank of the update.
        alpha: The update is scaled by alpha/rank.
        dropout: The dropout on the update's input.
        rslora: Whether it is scaled by alpha/√rank instead.
    """

    kept_A: Tensor | None
    kept_B: Tensor | None
    #: While they train, the Frobenius norm of each kept update.
    magnitudes: nn.Parameter | None
    #: [updates, kept ranks]: what one unit of each magnitude multiplies each kept rank by.
    kept_shares: Tensor | None
    _unmerged: Tensor | None

    def __init__(
        self, base: nn.Module, rank: int = 8, alpha: float = 16.0, dropout: float = 0.0, rslora: bool = False
    ) -> None:
        super().__init__()
        if not is_adaptable(base):
            raise InputError(f"LoRA adapts nn.Linear, GPT-2's Conv1D and nn.Conv2d without groups, not {base}.")
        check_settings(rank, alpha, dropout)
        self.base = base.requires_grad_(False)
        self.transposed = is_transposed(base)
        weight = self._base_weight
        #: A convolution's [channels, height, width]. None for a linear layer.
        self.kernel = tuple(weight.shape[1:]) if weight.dim() == 4 else None
        self.out_features, self.in_features = matrix_shape(weight, self.transposed)
        self.scale = alpha / (math.sqrt(rank) if rslora else rank)
        self.dropout = dropout
        like = torch.empty(0, dtype=torch.promote_types(weight.dtype, torch.float32), device=weight.device)
        self.lora_A = nn.Parameter(self._random_rows(rank).to(like))
        self.lora_B = nn.Parameter(like.new_zeros(self.out_features, rank))
        self.register_buffer("kept_A", None)
        self.register_buffer("kept_B", None)
        self.register_parameter("magnitudes", None)
        self.register_buffer("kept_shares", None)
        self.register_buffer("_unmerged", None, persistent=False)
        self.train(base.training)

    @property
    def rank(self) -> int:
        """The rank of the update that trains."""
        return self.lora_A.shape[0]

    @property
    def trains(self) -> bool:
        """Whether A or B requires gradients."""
        return self.lora_A.requires_grad or self.lora_B.requires_grad

    @property
    def merged(self) -> bool:
        """Whether the update is folded into the base weight."""
        return self._unmerged is not None

    def forward(self, x: Tensor) -> Tensor:
        """base(x) + s·B·A·x.

        Args:
            x: […, in], or for a convolution [examples, channels, height, width].
        """
        if self._unmerged is not None and self._unmerged.dtype != self._base_weight.dtype:
            with torch.autocast(x.device.type, enabled=False):  # which would round the merged weight again
                return self.base(x.to(self._base_weight.dtype)).to(self._unmerged.dtype)
        y = self.base(x)
        if self.merged:
            return y
        x = F.dropout(x.to(self.lora_A.dtype), self.dropout, self.training)
        a, b = self.factors()
        if isinstance(self.base, nn.Conv2d):
            reduced = self.base._conv_forward(x, a.view(len(a), *self._base_weight.shape[1:]), None)
            return y + F.conv2d(reduced * self.scale, b[..., None, None]).to(y.dtype)
        return y + F.linear(F.linear(x, a) * self.scale, b).to(y.dtype)

    def factors(self) -> tuple[Tensor, Tensor]:
        """A and B of the whole update: the kept ranks, then those that train."""
        if self.kept_A is None or self.kept_B is None:
            return self.lora_A, self.lora_B
        return torch.cat([self.kept_A, self.lora_A]), torch.cat([self._scaled(self.kept_B), self.lora_B], dim=1)

    def delta_weight(self) -> Tensor:
        """s·B·A, as [out, in]."""
        a, b = self.factors()
        return self.scale * (b @ a)

    def effective_weight(self) -> Tensor:
        """The base weight plus the update, in the base's own layout and dtype."""
        if self._unmerged is not None:
            return self._base_weight.to(self._unmerged.dtype)
        return (self._base_weight + self._stored(self.delta_weight())).to(self._base_weight.dtype)

    @property
    def weight(self) -> Tensor:
        """As `effective_weight`, for models that read a projection's tensors instead of calling it."""
        return self.effective_weight()

    @property
    def bias(self) -> Tensor | None:
        """The base layer's bias."""
        bias = getattr(self.base, "bias", None)
        return bias if bias is None or self._unmerged is None else bias.to(self._unmerged.dtype)

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        """MobileNet reads a convolution's geometry, to pad its input."""
        return getattr(self.base, name) if name in _GEOMETRY else super().__getattr__(name)

    @torch.no_grad()
    def merge(self) -> None:
        """Fold the update into the base weight, for inference.

        A base in bfloat16 or float16 becomes float32 until `unmerge`, as rounding would lose much of the update.
        """
        weight = self._base_weight
        if not isinstance(weight, nn.Parameter) or weight.element_size() < 2:
            raise InputError("An update cannot be folded into a quantised weight. `perdure export --merged` can.")
        if not self.merged:
            self._unmerged = weight.detach().clone()
            self.base.to(torch.promote_types(weight.dtype, torch.float32))
            with torch.autocast(weight.device.type, enabled=False):
                self._base_weight.add_(self._stored(self.delta_weight()))

    @torch.no_grad()
    def unmerge(self) -> None:
        """Put the base weight back from a copy: subtracting the update would drift in low precision."""
        if self._unmerged is not None:
            self.base.to(self._unmerged.dtype)
            self._base_weight.copy_(self._unmerged)
            self._unmerged = None

    def set_A(self, value: Tensor) -> None:
        """Copy values into A.

        Args:
            value: [rank, in].
        """
        self._set("A", self.lora_A, value)

    def set_B(self, value: Tensor) -> None:
        """Copy values into B.

        Args:
            value: [out, rank].
        """
        self._set("B", self.lora_B, value)

    @torch.no_grad()
    def grow(self, extra: int) -> None:
        """Add `extra` ranks, keeping the output: random rows in A, zero columns in B, the same scale.

        A and B become new parameters, so an optimiser that holds the old ones must be rebuilt.

        Args:
            extra: The number of ranks to add.
        """
        check_range("extra", extra, at_least=1)
        a, b = self.lora_A, self.lora_B
        self.lora_A = nn.Parameter(torch.cat([a, self._random_rows(extra).to(a)]), a.requires_grad)
        self.lora_B = nn.Parameter(F.pad(b, (0, extra)), b.requires_grad)

    @torch.no_grad()
    def keep(self, rank: int) -> None:
        """Freeze the whole update, and start a new one beside it. The output stays as it is.

        Args:
            rank: The rank of the new update.
        """
        a, b = (factor.detach().clone() for factor in self.factors())
        self.renew(rank)
        self.kept_A, self.kept_B = a, b

    @torch.no_grad()
    def train_magnitudes(self, ranks: Sequence[int]) -> None:
        """Let the size of each kept update train, while its direction stays frozen. The output stays as it is.

        Args:
            ranks: Of the kept updates, in order. With none, all are frozen again at the sizes that they have reached.
        """
        if self.kept_A is None or self.kept_B is None:
            return
        self.kept_B, self.magnitudes, self.kept_shares = self._scaled(self.kept_B), None, None
        if ranks:
            updates = zip(self.kept_A.split(list(ranks)), self.kept_B.split(list(ranks), dim=1), strict=True)
            norms = self.scale * torch.stack([((b.T @ b) * (a @ a.T)).sum() for a, b in updates]).clamp_min(0).sqrt()
            shares = torch.where(norms > 0, 1 / norms, 0)
            self.magnitudes = nn.Parameter(norms)
            self.kept_shares = torch.block_diag(*(one.expand(1, n) for one, n in zip(shares, ranks, strict=True)))

    @torch.no_grad()
    def renew(self, rank: int, kept: int = 0, magnitudes: int = 0) -> None:
        """Start again from the base, with new parameters.

        Args:
            rank: The rank of the new update.
            kept: How many frozen ranks to make room for. They are zero.
            magnitudes: How many trainable magnitudes of kept updates to make room for. They are zero.
        """
        self.unmerge()
        like = self.lora_A
        self.lora_A = nn.Parameter(self._random_rows(rank).to(like), self.lora_A.requires_grad)
        self.lora_B = nn.Parameter(like.new_zeros(self.out_features, rank), self.lora_B.requires_grad)
        self.kept_A = like.new_zeros(kept, self.in_features) if kept else None
        self.kept_B = like.new_zeros(self.out_features, kept) if kept else None
        self.magnitudes = nn.Parameter(like.new_zeros(magnitudes)) if magnitudes else None
        self.kept_shares = like.new_zeros(magnitudes, kept) if magnitudes else None

    def extra_repr(self) -> str:
        return f"rank={self.rank}, scale={self.scale:g}, dropout={self.dropout:g}, merged={self.merged}"

    @property
    def _base_weight(self) -> Tensor:
        return cast(Tensor, self.base.weight)

    def _scaled(self, kept_b: Tensor) -> Tensor:
        if self.magnitudes is None or self.kept_shares is None:
            return kept_b
        return kept_b * (self.magnitudes[:, None] * self.kept_shares).sum(0)  # not a matmul, which autocast would round

    def _stored(self, weight: Tensor) -> Tensor:
        """From [out, in] to the layout that the base stores."""
        return weight.T if self.transposed else weight.view(self._base_weight.shape)

    def _random_rows(self, rows: int) -> Tensor:
        # nn.Linear's own range. Drawn on the CPU, so that a seed gives the same rows on any device.
        bound = 1 / math.sqrt(self.in_features)
        return torch.empty(rows, self.in_features, device="cpu").uniform_(-bound, bound)

    @torch.no_grad()
    def _set(self, name: str, factor: nn.Parameter, value: Tensor) -> None:
        if value.shape != factor.shape:
            raise InputError(f"LoRA factor {name} has shape {list(factor.shape)}, not {list(value.shape)}.")
        was_merged = self.merged
        self.unmerge()
        factor.copy_(value)
        if was_merged:
            self.merge()
