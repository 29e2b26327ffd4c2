"""Which rows a rehearsal buffer holds."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

ByRow = Callable[[np.ndarray], np.ndarray]  # from the numbers of rows to a value for each


@dataclass(frozen=True)
class Reservoir:
    """A uniform sample, without repeats, of at most `size` of the rows that it has been offered.

    Every row has a random priority of its own, and the lowest stay (Efraimidis and Spirakis 2006). Unlike
    Vitter's counter, that makes the content independent of the order of the offers, of epochs and of ranks.
    With several classes each gets an equal share, and one that is too small for its share leaves it to the others.
    """

    size: int
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # sorted

    def __len__(self) -> int:
        return len(self.rows)

    def offered(self, rows: np.ndarray, priorities: ByRow, classes: ByRow | None = None) -> "Reservoir":
        """The reservoir after it has seen `rows`."""
        candidates = np.union1d(self.rows, rows)
        candidates = candidates[np.argsort(priorities(candidates), kind="stable")]
        if classes is not None:
            own_classes = classes(candidates)
            by_class = np.argsort(own_classes, kind="stable")
            ordered = own_classes[by_class]
            place_in_class = np.empty_like(by_class)
            place_in_class[by_class] = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
            candidates = candidates[np.argsort(place_in_class, kind="stable")]
        return Reservoir(self.size, np.sort(candidates[: self.size]))

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        """`count` different rows, or all of them if there are fewer. Sorted."""
        return np.sort(random.choice(self.rows, min(count, len(self)), replace=False))
