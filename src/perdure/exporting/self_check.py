"""Trying a written classifier on made-up rows, so that an export which predicts otherwise is never handed over."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from perdure.exporting.source import ExportSource
from perdure.system.errors import InputError, is_out_of_memory, one_line
from perdure.tasks.new_rows import new_rows

_TOLERANCE = 2e-3  # of a probability. A closed-form head's logits are large, and float32 rounds them.


class SelfCheck:
    """Make it before the model is merged or otherwise changed, as it then asks the model for its answers."""

    def __init__(self, source: ExportSource, rows: Sequence[Any]) -> None:
        """`rows` are as `predict` takes them."""
        network, task = source.network, source.view.task
        given = new_rows(task, rows, source.saved.shape, source.config.benchmark.rules_version)
        encoded = task.kind.encode(given, network)
        with torch.no_grad():  # and in float32, as the export is
            features = [network.features(encoded.batch(np.array([row])).inputs) for row in range(len(rows))]
            self.features = torch.cat(features)
            self.probabilities = source.classifier(self.features).numpy()
        self.rows = rows
        self._takes_batches = network.longest_batched_row >= network.text.max_length

    def verify(self, probabilities_of: Callable[[Sequence[Any]], Any], remedy: str) -> str:
        """Raise InputError unless the export agrees, on a row alone and on a batch. Returns a note for its user."""
        together = [slice(0, 1), slice(1, None)]
        for batch in together if self._takes_batches else [slice(row, row + 1) for row in range(len(self.rows))]:
            try:
                found = np.asarray(probabilities_of(self.rows[batch]))
            except Exception as error:  # of the other library, which may raise anything
                if is_out_of_memory(error):
                    raise
                raise InputError(f"The export fails on made-up rows ({one_line(error)}). {remedy}") from None
            expected = self.probabilities[batch]
            difference = np.abs(found - expected).max() if found.shape == expected.shape else 1.0
            if not difference <= _TOLERANCE:
                raise InputError(
                    f"The export does not predict as the run does: on made-up rows, a probability is off by "
                    f"{difference:.2g}. {remedy}"
                )
        note = "It agrees with `perdure predict` on made-up rows."
        return note if self._takes_batches else f"{note} Give it one row at a time, as padding changes its outputs."
