"""What a task asks of the network's outputs: a loss, a likelihood and a score, each per example."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional as F


class Objective(ABC):
    metric: str
    higher_is_better: bool

    @abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def scores(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def sample(self, outputs: Tensor) -> Tensor:
        """Targets drawn from the distribution that `outputs` describes."""

    @abstractmethod
    def chance_loss(self, outputs: int) -> float:
        """The loss of a model that knows nothing, or 0 if that depends on the data."""

    def log_likelihoods(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -self.losses(outputs, targets)


class Classification(Objective):
    metric = "accuracy"
    higher_is_better = True

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, reduction="none")

    def scores(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs.argmax(-1) == targets).to(outputs.dtype)

    def sample(self, outputs: Tensor) -> Tensor:
        # The Gumbel-max trick. Unlike torch.multinomial it does not raise on a diverged model.
        return (outputs - torch.empty_like(outputs).exponential_().log()).argmax(-1)

    def chance_loss(self, outputs: int) -> float:
        return math.log(outputs)


class Regression(Objective):
    """Mean squared error. The likelihood is a Gaussian of unit variance around each output."""

    metric = "mse"
    higher_is_better = False

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().mean(-1)

    def scores(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.losses(outputs, targets)

    def sample(self, outputs: Tensor) -> Tensor:
        return outputs + torch.randn_like(outputs)

    def chance_loss(self, outputs: int) -> float:
        return 0.0

    def log_likelihoods(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -(outputs - targets).square().sum(-1) / 2
