"""`head.align=true`: retraining a head on samples of the stored class Gaussians (Zhang et al. 2023, SLCA).

Heads that were trained in different tasks have never been compared with each other. Here they are trained together,
with equally many samples of every class.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

STEPS = 200
SHRINKAGE = 0.1  # of the covariance that all classes share
_ROWS_A_STEP = 256  # at least
_RATE = 0.03  # of Adam at its first step, as a share of the weights' root mean square


@torch.enable_grad()
def align(layers: Sequence[nn.Module], means: Tensor, covariance: Tensor, known: Tensor) -> None:
    """Train `layers`, whose outputs side by side are the classes of `means` [classes, width].

    `known` [classes] is false for those that have had no rows. The samples depend on nothing but the arguments.
    """
    generator, parameters = torch.Generator().manual_seed(0), [p for layer in layers for p in layer.parameters()]
    centres, root = means[known].float(), torch.linalg.cholesky(covariance).float()
    classes = torch.arange(len(centres), device=means.device).repeat(-(-_ROWS_A_STEP // len(centres)))
    size = float(torch.cat([p.detach().flatten() for p in parameters]).square().mean().sqrt())
    optimizer = torch.optim.Adam(parameters, _RATE * max(size, means.shape[1] ** -0.5))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        noise = torch.randn(len(classes), means.shape[1], generator=generator).to(means.device)
        samples = centres[classes] + noise @ root.T
        logits = torch.cat([layer(samples) for layer in layers], dim=1)
        F.cross_entropy(logits[:, known], classes).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
