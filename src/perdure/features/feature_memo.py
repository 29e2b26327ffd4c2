"""Remembering the features that a backbone gave, for as long as it has the same weights or may get them back."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from perdure.checkpointing.weights import trained_weights
from perdure.evaluation.scoring import Scorer
from perdure.features.frozen_features import BUDGET_BYTES, KnownFeatures
from perdure.features.passes import all_features
from perdure.heads.base import is_of_a_head
from perdure.models.network import Network
from perdure.tasks.sequence import Task

_BACKBONES = 3  # whose features are kept: the untrained one, and those from before and after a task's training


def backbone_weights(network: Network) -> dict[str, Tensor]:
    """The live tensors in which the backbone may differ from its base."""
    return {name: tensor for name, tensor in trained_weights(network).items() if not is_of_a_head(name)}


class FeatureMemo:
    """It changes no number, so it is in no checkpoint.

    It is `safe` only if the features depend on nothing but `backbone_weights`. Otherwise it remembers nothing.
    """

    def __init__(self, scorer: Scorer, tasks: Sequence[Task], safe: bool) -> None:
        size = 4 * scorer.network.width * sum(len(rows) for task in tasks for rows in task.splits.values())
        self._scorer, self._remembers = scorer, safe and scorer.network.takes_features and size <= BUDGET_BYTES
        #: By the hash of a backbone's weights, the one used last at the end; then by task and split.
        self._known: dict[bytes, dict[tuple[str, str], Tensor]] = {}

    @contextmanager
    def standing_in(self, tasks: Sequence[Task], *splits: str) -> Iterator[None]:
        """Within it these splits give their features under the present weights, in place of their inputs.

        Every rank must enter it.
        """
        wanted = [(task, split) for task in tasks for split in splits if self._remembers and split in task.splits]
        own = [(task, split, task.splits[split]) for task, split in wanted]
        known = self._of_the_present_weights() if own else {}
        try:
            for task, split, rows in own:
                if (task.name, split) not in known:
                    known[task.name, split] = all_features(self._scorer, rows)
                task.splits[split] = KnownFeatures(rows.targets, rows, known[task.name, split], for_training=True)
            yield
        finally:
            for task, split, rows in own:
                task.splits[split] = rows

    def forget_training_rows(self) -> None:
        for key, known in self._known.items():
            self._known[key] = {(task, split): own for (task, split), own in known.items() if split != "train"}

    def _of_the_present_weights(self) -> dict[tuple[str, str], Tensor]:
        digest = hashlib.sha256()
        for tensor in backbone_weights(self._scorer.network).values():
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        key = digest.digest()
        self._known[key] = self._known.pop(key, {})
        self._known = dict(list(self._known.items())[-_BACKBONES:])
        return self._known[key]
