"""All that a callback may know of the Lightning module that it serves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from perdure.fisher.signals import Likelihoods
from perdure.training import ranks
from perdure.training.guard import Verdict


@dataclass
class StepReport:
    """One optimiser step, gathered over its accumulated batches."""

    number: int = -1  # the trainer's `global_step` while the step is under way
    batches: list[tuple[Tensor, float, int]] = field(default_factory=list)  # mean task loss, weight, examples
    terms: dict[str, list[Tensor]] = field(default_factory=dict)  # each added term, for each batch
    verdict: Verdict | None = None  # set by the guard

    @property
    def skipped(self) -> bool:
        return self.verdict is not None and self.verdict.skipped is not None

    @cached_property
    def task_loss(self) -> tuple[float, int]:
        """The mean task loss over all ranks, and the number of examples. Every rank must ask."""
        own = [(self._numbers[id(loss)] * weight, weight, examples) for loss, weight, examples in self.batches]
        summed, weight, examples = ranks.total([sum(column) for column in zip(*own, strict=True)])
        return summed / weight, int(examples)

    @cached_property
    def mean_terms(self) -> dict[str, float]:
        """Each added term, averaged over the batches of all ranks. Every rank must ask."""
        totals = ranks.total(
            [sum(self._numbers[id(v)] for v in values) / len(values) for values in self.terms.values()]
        )
        return {name: total / ranks.count() for name, total in zip(self.terms, totals, strict=True)}

    @cached_property
    def _numbers(self) -> dict[int, float]:
        """All in one copy when the guard needs the loss, so that logging does not wait for a GPU again."""
        tensors = [*(loss for loss, _, _ in self.batches), *(v for values in self.terms.values() for v in values)]
        away = [tensor for tensor in tensors if not tensor.is_cpu]
        copied = torch.stack([tensor.reshape(()).double() for tensor in away]).tolist() if away else []
        return {id(t): float(t) for t in tensors if t.is_cpu} | dict(zip(map(id, away), copied, strict=True))


class Learner(LightningModule, ABC):
    """A module that methods, growth and the guard can work with.

    A subclass sets `network`, implements `log_likelihoods`, and returns `total_loss(…)` from `training_step`.
    """

    network: nn.Module

    def __init__(self) -> None:
        super().__init__()
        self.task_name = ""
        self.step = StepReport()
        self._terms: dict[str, Tensor | Callable[[], Tensor]] = {}

    @abstractmethod
    def log_likelihoods(self, batch: Any, sampled: bool) -> Likelihoods:
        """Per example, of the batch's labels, or with `sampled` of labels drawn from the model."""

    def fisher_batches(self, batch: Any) -> list[Any]:
        """The parts of a batch that `log_likelihoods` must be given apart for their Fisher. Usually the batch."""
        return [batch]

    def counts(self, batch: Any) -> bool:
        """False for a filler batch, which only keeps its rank in step with the others."""
        return True

    def task_batches(self, max_rows: int | None = None) -> Iterator[Any]:
        """This rank's share of one pass over the training rows of the task that has just been fitted."""
        raise NotImplementedError(f"This method needs a pass over the task: give {type(self).__name__} task_batches.")

    def add_loss(self, name: str, term: Tensor | Callable[[], Tensor]) -> None:
        """Add a named term to the loss of the coming batch. Call it from `on_train_batch_start`.

        A function is called after the batch's forward pass.
        """
        self._terms[name] = term

    def total_loss(self, task_loss: Tensor, examples: int, weight: float = 1.0) -> Tensor:
        """The mean `task_loss` of a batch, times its `weight` in the step, plus the added terms."""
        if self.step.number != self.global_step:
            self.step = StepReport(self.global_step)
        terms = {name: term() if callable(term) else term for name, term in self._terms.items()}
        self._terms = {}
        self.step.batches.append((task_loss.detach(), weight, examples))
        for name, term in terms.items():
            self.step.terms.setdefault(name, []).append(term.detach())
        return sum(terms.values(), start=task_loss * weight)


class LearnerCallback(Callback):
    """A callback with a hook for the end of a whole optimiser step, which Lightning lacks."""

    def on_step_end(self, trainer: Trainer, learner: Learner) -> None:
        """The step was taken or skipped; `learner.step` describes it."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        as_learner(pl_module).step = StepReport()  # every Trainer counts its steps from 0

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        learner = as_learner(pl_module)
        if trainer.global_step != learner.step.number:
            self.on_step_end(trainer, learner)


class InOrder(LearnerCallback):
    """Several `on_step_end` as one callback, since Lightning takes its time over every hook of every callback."""

    def __init__(self, *actions: Callable[[Trainer, Learner], None]) -> None:
        self._actions = actions

    def on_step_end(self, trainer: Trainer, learner: Learner) -> None:
        for action in self._actions:
            action(trainer, learner)


def as_learner(module: LightningModule) -> Learner:
    if not isinstance(module, Learner):
        raise TypeError(f"perdure's callbacks need a module that subclasses Learner, not {type(module).__name__}.")
    return module
