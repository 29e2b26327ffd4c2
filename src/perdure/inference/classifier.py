"""From a backbone's features to calibrated probabilities. `predict` and every export use this one module."""

from functools import partial

import torch
from torch import Tensor, nn

from perdure.heads.calibration import Calibration
from perdure.models.network import Network
from perdure.tasks.sequence import TaskView


class Classifier(nn.Module):
    """Each method takes the network's features, [rows, width]. The outputs are in the order of the view's labels."""

    def __init__(self, network: Network, view: TaskView, calibration: Calibration) -> None:
        super().__init__()
        self.heads, self.familiarity = network.heads, calibration.familiarity
        self.temperature, self._threshold = calibration.temperature, calibration.threshold
        self._scores, self._kind = partial(view.read, network, as_trained=False), view.task.kind
        if self.familiarity is not None:
            self.familiarity.to(network.device)

    def forward(self, features: Tensor) -> Tensor:
        return self._kind.probabilities(self.logits(features))

    def logits(self, features: Tensor) -> Tensor:
        """Those that the run was scored by, over the temperature, which changes no prediction."""
        return self._scores(features) / self.temperature

    def is_unfamiliar(self, features: Tensor) -> Tensor:
        """[rows]: whether each is unlike every class."""
        if self.familiarity is None:
            return features.new_zeros(len(features), dtype=torch.bool)
        return self.familiarity(features) < self._threshold
