"""Second-moment matrices in O(d·k) memory: sketched while collecting, low rank plus diagonal when stored."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

EXACT_WIDTH = 256  # up to here a d×d buffer is small enough to keep whole
SKETCH_COLUMNS = 48
_CUTOFF = 1e-6  # eigenvalues this far under the largest are float32 rounding, and must not be inverted
_PULLED_BACK_DIRECTIONS = 16  # at least


class Covariance(NamedTuple):
    """C ≈ root·rootᵀ + diag(rest), with root [d, k] and rest [d]. The diagonal of C is exact."""

    root: Tensor
    rest: Tensor

    def diagonal(self) -> Tensor:
        return self.root.square().sum(1) + self.rest

    def quadratic(self, u: Tensor) -> Tensor:
        """uᵀ·C·u for u [d, m], without forming C."""
        projected = self.root.mT @ u
        return projected.mT @ projected + u.mT @ (self.rest.unsqueeze(-1) * u)

    def squares(self, u: Tensor) -> Tensor:
        """[m]: the diagonal of uᵀ·C·u."""
        return (self.root.T @ u).square().sum(0) + self.rest @ u.square()


@lru_cache(maxsize=32)
def random_probe(width: int, dtype: torch.dtype, device: torch.device, columns: int = SKETCH_COLUMNS) -> Tensor:
    """Ω [d, columns]. It is part of the checkpoint format: a stored sketch means nothing under another Ω."""
    generator = torch.Generator().manual_seed(width)
    signs = torch.randint(2, (width, columns), generator=generator) * 2 - 1
    return signs.to(device, dtype)


def sketch(rows: Tensor) -> tuple[Tensor, Tensor]:
    """C·Ω and diag(C) for C = Σ r·rᵀ over `rows` [n, d]; for a narrow layer Ω is the identity.

    Both are linear in C, so they can be summed, discounted and all-reduced.
    """
    width = rows.shape[1]
    probed = rows if width <= EXACT_WIDTH else rows @ random_probe(width, rows.dtype, rows.device)
    return rows.T @ probed, rows.square().sum(0)


def from_sketch(sketched: Tensor, diagonal: Tensor, directions: int) -> Covariance:
    """The top directions of what `sketch` has summed."""
    width = len(sketched)
    probe = None if width <= EXACT_WIDTH else random_probe(width, torch.float64, sketched.device)
    return _cut(_nystrom_root(sketched, probe), diagonal.double(), directions, sketched.dtype)


def principal_root(sketched: Tensor, probe: Tensor | None) -> Tensor:
    """R with R·Rᵀ ≈ C, from C·Ω or without a probe Ω from C. Its columns are orthogonal, and the longest first."""
    left, singular, _ = torch.linalg.svd(_nystrom_root(sketched, probe), full_matrices=False)
    return (left * singular).to(sketched.dtype)


def _nystrom_root(sketched: Tensor, probe: Tensor | None) -> Tensor:
    """A root of the Nyström approximation Y·(ΩᵀY)⁺·Yᵀ, where Y = C·Ω.

    Float64, because in float32 the choice of directions amplifies rounding to about 1e-2.
    """
    y = sketched.double()
    core = y if probe is None else probe.double().T @ y
    values, vectors = torch.linalg.eigh((core + core.T) / 2)
    return y @ (vectors * torch.where(values > _CUTOFF * values[-1].clamp_min(0), values.rsqrt(), 0))


def combine(first: Covariance, a: float, second: Covariance, b: float, directions: int) -> Covariance:
    """a·first + b·second, cut to `directions` again."""
    root = torch.cat([a**0.5 * first.root.double(), b**0.5 * second.root.double()], dim=1)
    diagonal = a * first.diagonal().double() + b * second.diagonal().double()
    return _cut(root, diagonal, directions, first.root.dtype)


def pulled_back(covariance: Covariance, weight: Tensor) -> Covariance:
    """Wᵀ·C·W, for `weight` [d, d′]."""
    root = weight.double().T @ torch.cat([covariance.root, covariance.rest.sqrt().diag()], dim=1).double()
    return _cut(
        root, root.square().sum(1), max(_PULLED_BACK_DIRECTIONS, covariance.root.shape[1]), covariance.root.dtype
    )


def _cut(root: Tensor, diagonal: Tensor, directions: int, dtype: torch.dtype) -> Covariance:
    left, singular, _ = torch.linalg.svd(root, full_matrices=False)
    kept = left[:, :directions] * singular[:directions]
    rest = (diagonal - kept.square().sum(1)).clamp_min(0)
    return Covariance(kept.to(dtype).contiguous(), rest.to(dtype))
