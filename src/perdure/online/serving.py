"""Predictions from a second model that shares the frozen base, and that is handed whole sets of trained weights."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from perdure.experiment.adapter_folder import About
from perdure.experiment.config import RunConfig
from perdure.experiment.trained import TrainedModel
from perdure.lora.named import Adapters, sharing_copy
from perdure.models.network import Network


class Server:
    """For one set of tasks and heads. When those change, a new server takes its place."""

    def __init__(self, network: Network, about: About, config: RunConfig, weights: Mapping[str, Tensor]) -> None:
        about = replace(about, sequence=replace(about.sequence))
        self._model = TrainedModel(sharing_copy(network, network), about, config, {})
        self._adapters = Adapters(self._model.network)
        self._one_at_a_time = threading.Lock()  # tokenizers and `generate` keep state
        self._version = 0
        self.swap_in(weights)

    def swap_in(self, weights: Mapping[str, Tensor]) -> None:
        self._version += 1
        self._adapters.add(str(self._version), weights)
        self._adapters.activate(str(self._version))
        if self._version > 1:
            self._adapters.remove(str(self._version - 1))

    def predictions(self, rows: Iterable[Any], task: str | None, **writing: Any) -> list[dict[str, Any]]:
        with self._one_at_a_time, self._adapters.pinned():
            return list(self._model.predictions(rows, task, **writing))
