"""Predictions from a second model that shares the frozen base, and that is handed whole sets of trained weights."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from perdure.building.config import RunConfig
from perdure.inference.model import TrainedModel
from perdure.lora.named import Adapters, sharing_copy
from perdure.models.network import Network
from perdure.state.adapter_folder import AdapterFolder
from perdure.tasks.kinds.base import Prediction


class Server:
    """For one set of tasks and heads. When those change, a new server takes its place."""

    def __init__(
        self, network: Network, saved: AdapterFolder, config: RunConfig, weights: Mapping[str, Tensor]
    ) -> None:
        saved = replace(saved, sequence=replace(saved.sequence))
        self._model = TrainedModel(sharing_copy(network, network), saved, config, {})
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

    def predictions(self, rows: Iterable[Any], task: str | None, **writing: Any) -> list[Prediction]:
        with self._one_at_a_time, self._adapters.pinned():
            return list(self._model.predictions(rows, task, **writing))
