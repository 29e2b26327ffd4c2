"""Passes over rows for their features, which the ranks divide among them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from perdure.data.rows import Encoded
from perdure.distributed import ranks
from perdure.evaluation.scoring import Scorer

#: Gives the features of each batch of row numbers.
FeaturesOf = Callable[[Scorer, Encoded, Sequence[np.ndarray]], Iterator[Tensor]]

ROWS_AT_A_TIME = 1024  # as each addition to sums passes over the whole matrix of second moments


def batches_of_sample(scorer: Scorer, rows: Encoded, sample: np.ndarray) -> list[np.ndarray]:
    """Batches of the rows that have these numbers, in the order of scoring, which puts like lengths together."""
    order = np.concatenate(scorer.batches(rows))
    return scorer.batches(rows, order[np.isin(order, sample)])


def own_share(
    scorer: Scorer, rows: Encoded, batches: Sequence[np.ndarray], features_of: FeaturesOf = Scorer.features_of
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """The numbers and the features of the rows in this rank's share of the batches, several batches at a time."""
    own, waiting = batches[ranks.rank() :: ranks.count()], []
    for count, (indices, features) in enumerate(zip(own, features_of(scorer, rows, own), strict=True), 1):
        waiting.append((indices, features))
        if count == len(own) or sum(len(numbers) for numbers, _ in waiting) >= ROWS_AT_A_TIME:
            yield np.concatenate([numbers for numbers, _ in waiting]), torch.cat([part for _, part in waiting])
            waiting = []


def all_features(
    scorer: Scorer,
    rows: Encoded,
    batches: Sequence[np.ndarray] | None = None,
    features_of: FeaturesOf = Scorer.features_of,
) -> Tensor:
    """[rows, width] in main memory, in the order of the rows' numbers. Every rank must ask.

    They are those of the rows in `batches`, which by default are the batches in which all of them are scored.
    """
    batches = scorer.batches(rows) if batches is None else batches
    own = [(indices, features.cpu()) for indices, features in own_share(scorer, rows, batches, features_of)]
    numbers, features = zip(*(pair for part in ranks.from_all(own) for pair in part), strict=True)
    return torch.cat(features)[np.argsort(np.concatenate(numbers))]
