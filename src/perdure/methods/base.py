"""What the task loop asks of a method, beyond Lightning's hooks."""

from torch import Tensor, nn

from perdure.training.protocol import Learner, LearnerCallback


class Method(LearnerCallback):
    """A method adds terms to the loss and owns its state, but never the optimiser's step.

    `state_dict` must hold everything that it has learned, as tensors and plain values: it is what a
    checkpoint stores, and what is rolled back with the weights before growth.
    """

    def check(self, network: nn.Module) -> None:
        """Raise InputError if the method cannot work with this network."""

    def on_task_start(self, learner: Learner) -> None:
        """Before a task's first step. A task may take several fits; this is called once."""

    def on_task_end(self, learner: Learner) -> None:
        """After a task's last step, before the tasks are scored: the time to consolidate."""

    def artifacts(self) -> dict[str, dict[str, Tensor]]:
        """Tensors to store beside each task's adapter, by file name without `.safetensors`."""
        return {}
