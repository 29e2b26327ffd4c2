"""Rows that are tensors of any one shape, which a user's own module gets as they are."""

from collections.abc import Iterable
from dataclasses import dataclass

from perdure.data.rows import Encoded, NumberRows
from perdure.models.network import Network


@dataclass
class TensorRows(NumberRows):
    def content(self) -> Iterable[bytes]:
        return [repr((self.x.dtype, list(self.x.shape[1:]))).encode(), *super().content()]

    def width(self) -> int:
        return self.x.shape[1:].numel()

    def encode(self, network: Network) -> Encoded:
        return self if network.takes_tensors else NumberRows(self.targets, self.x.flatten(1).float(), self.selected)
