"""What someone's own Lightning module tells perdure about its batches, which perdure cannot look into."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from perdure.fisher.signals import Likelihoods
from perdure.system.errors import InputError


class LearnerBase(LightningModule, ABC):
    """The part of `Learner` that its context calls."""

    network: nn.Module
    task_name: str

    @abstractmethod
    def log_likelihoods(self, batch: object, sampled: bool) -> Likelihoods:
        """Each example's log-likelihood.

        Args:
            batch: One of the loader's, on the device.
            sampled: Whether it is of a label that is drawn from the model, in place of the true one.
        """

    def logits_of(self, batch: object) -> Tensor:
        """[examples, classes] or [examples, tokens, vocabulary], for the methods that distil.

        By default, what `network` returns within `log_likelihoods`.

        Args:
            batch: One of the loader's, on the device.
        """
        outputs: list[object] = []
        with self.network.register_forward_hook(lambda _, __, output: outputs.append(output)):
            self.log_likelihoods(batch, False)
        if len(outputs) != 1 or not isinstance(logits := getattr(outputs[0], "logits", outputs[0]), Tensor):
            raise InputError(f"This method needs a batch's logits. Give {type(self).__name__} logits_of(batch).")
        return logits

    def mean_loss_of(self, batch: object) -> Tensor:
        """The loss that `training_step` gives to `total_loss`, for the methods that rehearse.

        By default, minus the mean of `log_likelihoods`. Override it if yours is another, such as a mean over tokens.

        Args:
            batch: One of the loader's, on the device.
        """
        return -self.log_likelihoods(batch, False).values.mean()

    def fisher_batches(self, batch: object) -> Sequence[object]:
        """The parts that `log_likelihoods` must be given apart for their Fisher. By default, the whole batch.

        Args:
            batch: One of the loader's.
        """
        return [batch]

    @abstractmethod
    def task_batches(self, max_rows: int | None = None) -> Iterator[object]: ...
