"""The Lightning side of the step: a module that perdure's callbacks can serve, and the base of those callbacks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from perdure.fisher.signals import Likelihoods
from perdure.lightning.learner_context import LearnerContext
from perdure.system.errors import InputError
from perdure.training.context import Context
from perdure.training.step import StepParticipant, StepReport, Term


class Learner(LightningModule, ABC):
    """A Lightning module that methods, growth and the guard can work with.

    A subclass sets `network`, implements `log_likelihoods`, and returns `total_loss(…)` from `training_step`.

    Attributes:
        network: The model.
        task_name: The task under way. If it is left empty, the tasks are called "task 1", "task 2" and so on.
    """

    network: nn.Module

    def __init__(self) -> None:
        super().__init__()
        self.task_name = ""
        # A private name, as a subclass may well have a `context` of its own.
        self._perdure_context: Context = LearnerContext(self)

    @property
    def step(self) -> StepReport:
        """The step under way, or the last one: its `task_loss`, its `mean_terms`, and whether it was `skipped`."""
        return self._perdure_context.step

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

    def counts(self, batch: object) -> bool:
        """False for a filler, which only keeps its rank in step with the others.

        Args:
            batch: One of the loader's.
        """
        return True

    def task_batches(self, max_rows: int | None = None) -> Iterator[object]:
        """This rank's share of one pass over the task. By default, over its training loader.

        Args:
            max_rows: Stop after the batch that reaches this many rows.
        """
        rows, context = 0, self._perdure_context
        assert isinstance(context, LearnerContext)
        for given in context.loader():
            # As Lightning does before a training step, with the hooks of the module or of its data module.
            batch = self._apply_batch_transfer_handler(self._on_before_batch_transfer(given))
            yield batch
            rows += len(tree_leaves(batch)[0]) if max_rows else 0
            if max_rows and rows >= max_rows:
                return

    def add_loss(self, name: str, term: Term) -> None:
        """Add a term to the loss of the coming batch. Call it from `on_train_batch_start`.

        Args:
            name: What it is logged as. A method that gives a name twice replaces its term.
            term: A scalar, or a function that computes it after the batch's forward pass.
        """
        engine = self._perdure_context.engine
        engine.add_terms({name: term}, replace=not engine.has_several_methods)

    def total_loss(self, task_loss: Tensor, examples: int, weight: float = 1.0) -> Tensor:
        """The loss to return from `training_step`: the task's, and the terms that have been added.

        Args:
            task_loss: The batch's mean loss.
            examples: How many rows the batch has.
            weight: What `task_loss` is multiplied by, where the batches of a step are unequal.
        """
        self._begin_report()
        total = self._perdure_context.engine.total_loss(task_loss, examples, weight)
        if isinstance(self._perdure_context, LearnerContext):
            self._perdure_context.end_training_pass()
        return total

    def _begin_report(self) -> None:
        if self.step.number != self.global_step:
            self._perdure_context.engine.report = StepReport(self.global_step)


def context_of(module: LightningModule) -> Context:
    if not hasattr(module, "_perdure_context"):  # quicker than isinstance, and asked many times a step
        raise TypeError(f"perdure's callbacks need a module that subclasses Learner, not {type(module).__name__}.")
    return vars(module)["_perdure_context"]


class StepCallback(StepParticipant, Callback):
    """Takes part in each step of a Trainer. Its Lightning hooks call the phases of `training.step`."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        context = context_of(pl_module)
        if isinstance(context, LearnerContext) and trainer.precision in ("16-mixed", "16-true"):
            raise InputError(
                "In fp16 the gradients are scaled or too small, so penalties, the Fisher and the guard would be wrong. "
                'Give the Trainer precision="bf16-mixed" or "32-true".'
            )
        context.engine.report = StepReport()  # every Trainer counts its steps from 0
        context.optimizer = trainer.optimizers[0]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        context = context_of(pl_module)
        context.engine.add_terms(self.loss_terms(context, batch))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        context = context_of(pl_module)
        context.optimizer = optimizer
        self.transform_gradients(context)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if trainer.global_step != context_of(pl_module).step.number:  # or the step has more batches to accumulate
            self.on_step_end(trainer, pl_module)

    def on_step_end(self, trainer: Trainer, learner: LightningModule) -> None:
        """Lightning has no hook for the end of a whole optimiser step. This one calls `after_step`.

        Args:
            trainer: The one that took it.
            learner: Its module.
        """
        self.after_step(context_of(learner))


class InOrder(StepCallback):
    """Several participants as one callback, since Lightning takes its time over every hook of every callback."""

    def __init__(self, *participants: StepParticipant) -> None:
        self._participants = participants

    def loss_terms(self, context: Context, batch: object) -> dict[str, Term]:
        return {name: term for one in self._participants for name, term in one.loss_terms(context, batch).items()}

    def after_step(self, context: Context) -> None:
        for participant in self._participants:
            participant.after_step(context)
