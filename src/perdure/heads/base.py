"""The interface of the `head` config group, and its default."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import nn


class Head(ABC):
    """Makes the modules that turn a backbone's features into logits. Subclass it as a dataclass of settings.

    There is one such module for each task, or one for all in the domain scenario. A run stores its `state_dict`.
    """

    @abstractmethod
    def build(self, width: int, outputs: int, bias: bool) -> nn.Module:
        """A new module from [examples, width] to [examples, outputs].

        A tensor with an entry for each output must have the outputs as its first dimension, since online learning may
        add some.

        Args:
            width: How many features the backbone gives.
            outputs: How many classes, or numbers, it is to give.
            bias: False if the architecture's own classifier has no bias.
        """


@dataclass
class LinearHead(Head):
    def build(self, width: int, outputs: int, bias: bool) -> nn.Module:
        return nn.Linear(width, outputs, bias)
