"""The one Lightning module, which serves every model and method, and the `train` config section."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from perdure.errors import check_range
from perdure.fisher.signals import Likelihoods
from perdure.models.network import Network
from perdure.seeding import derive, reseed
from perdure.tasks.batches import StepPlan, step_batches
from perdure.tasks.rows import Batch
from perdure.tasks.sequence import Task, TaskView
from perdure.training import ranks
from perdure.training.hardware import Hardware
from perdure.training.protocol import Learner
from perdure.training.schedules import Schedule
from perdure.training.scoring import Scorer


@dataclass
class Training:
    epochs: int = 3
    steps_per_task: int | None = None
    batch_size: int = 16
    accumulate: int = 1
    eval_batch_size: int = 64
    validate_every: int | None = None
    restore_best: bool = False
    keep_optimizer: bool = False

    def __post_init__(self) -> None:
        for name in (
            "epochs",
            "steps_per_task",
            "batch_size",
            "accumulate",
            "eval_batch_size",
            "validate_every",
        ):
            check_range(f"train.{name}", getattr(self, name), at_least=1)


@dataclass
class Cursor:
    """Where a task stands. With the seed, this fixes its next rows, random numbers and learning rate."""

    step: int = 0  # steps spent on the task
    schedule_start: int = 0  # the step at which the schedule last began


class TaskModule(Learner):
    network: Network
    view: TaskView
    optimizer: torch.optim.Optimizer

    def __init__(
        self,
        network: Network,
        settings: Training,
        schedule: Schedule,
        lr: float,
        hardware: Hardware,
        seed: int,
    ) -> None:
        super().__init__()
        self.network = network
        self.settings = settings
        self.schedule = schedule
        self.base_lr = lr
        self.scorer = Scorer(network, hardware, settings.eval_batch_size)
        self.seed = seed
        self.cursor = Cursor()

    def set_task(self, view: TaskView, cursor: Cursor) -> None:
        self.view = view
        self.task_name = view.task.name
        self.cursor = cursor
        self.plan = self._plan(view.task)
        self.budget = self.budget_for(view.task)
        self.network.train_heads(view.heads)

    def _plan(self, task: Task) -> StepPlan:
        step_size = self.settings.batch_size * self.settings.accumulate
        return StepPlan(task.splits["train"], step_size, derive(self.seed, "batches", task.name))

    def budget_for(self, task: Task) -> int:
        return self.settings.steps_per_task or self.settings.epochs * self._plan(task).steps_per_epoch

    def train_dataloader(self) -> "_RemainingBatches":
        return _RemainingBatches(self, self.cursor.step)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer  # it outlives each Trainer, so that growth can keep its moments

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch.to(device)

    def on_fit_start(self) -> None:
        self.train()  # Lightning leaves modes as they are, and pretrained models arrive in evaluation mode

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        # The first hook of a batch, so that what a callback draws is addressed by the step too.
        reseed(self.seed, "step", self.task_name, self.cursor.step, batch.part)
        return batch

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        start = self.cursor.schedule_start
        self.lr = self.schedule.rate(self.base_lr, self.cursor.step - start, self.budget - start)
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        objective = self.view.task.objective
        losses = objective.losses(self.scorer.outputs(self.view, batch), batch.targets)
        return self.total_loss(losses.sum() / objective.terms(batch.targets), batch.examples, batch.weight)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.cursor.step += 1

    def log_likelihoods(self, batch: Batch, sampled: bool) -> Likelihoods:
        objective, outputs = self.view.task.objective, self.scorer.outputs(self.view, batch)
        targets = objective.sample(outputs.detach(), batch.targets) if sampled else batch.targets
        masks = partial(self.network.token_mask, inputs=batch.inputs)
        return Likelihoods(objective.log_likelihoods(outputs, targets), masks)

    def counts(self, batch: Batch) -> bool:
        return batch.examples > 0


class _RemainingBatches:
    """This rank's batches from a step to the end of the task's budget, as one Lightning epoch."""

    def __init__(self, module: TaskModule, first_step: int) -> None:
        self._module = module
        self._steps = range(first_step, module.budget)

    def __len__(self) -> int:
        return len(self._steps) * self._module.settings.accumulate

    def __iter__(self) -> Iterator[Batch]:
        module = self._module
        for step in self._steps:
            indices = module.plan.indices(step)
            yield from step_batches(module.view, indices, module.settings.accumulate, ranks.rank(), ranks.count())
