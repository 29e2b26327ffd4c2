"""The cross-entropy of a frozen output layer, without ever holding all of its logits."""

from typing import Any

import torch
from torch import Tensor, nn

#: At a time. A CPU's should stay in its cache, and a GPU needs many rows for each pass over the output layer.
CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}


def token_losses(layer: nn.Module, states: Tensor, targets: Tensor | None) -> Tensor:
    """[tokens], for `states` [tokens, width]. Without `targets`, of tokens drawn from the model."""
    return _Chunked.apply(states, layer, targets)


class _Chunked(torch.autograd.Function):
    """A token's loss depends on its own state alone, so its gradient (p − onehot)·W is kept in place of its logits."""

    @staticmethod
    def forward(context: Any, states: Tensor, layer: Any, targets: Tensor | None) -> Tensor:
        losses, gradients, size = [], [], max(1, CHUNK_LOGITS["cpu" if states.is_cpu else "cuda"] // layer.out_features)
        for start in range(0, len(states), size):
            logs = layer(states[start : start + size]).float().log_softmax(-1)
            p = logs.exp()
            if targets is None:  # by the inverse of the distribution, at one random number a token
                cumulative = p.cumsum(-1)
                drawn = torch.searchsorted(cumulative, torch.rand_like(p[:, :1]) * cumulative[:, -1:], right=True)
                chosen = drawn.clamp_max(layer.out_features - 1)
            else:
                chosen = targets[start : start + size, None]
            losses.append(-logs.gather(1, chosen)[:, 0])
            p[torch.arange(len(p), device=p.device), chosen[:, 0]] -= 1
            gradients.append((p.to(layer.weight.dtype) @ layer.weight).to(states.dtype))
        context.save_for_backward(torch.cat(gradients))
        return torch.cat(losses)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        (gradients,) = context.saved_tensors
        return (upstream[0][:, None] * gradients).to(gradients.dtype), None, None
