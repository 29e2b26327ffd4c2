"""The one Lightning module, which serves every model and method, and the `train` config section."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from perdure.errors import RunError, check_range
from perdure.fisher.signals import Likelihoods, evaluation_mode
from perdure.models.network import Network
from perdure.seeding import derive, reseed
from perdure.tasks.batches import StepPlan, scoring_batches, step_batches
from perdure.tasks.sequence import Batch, Task, TaskView
from perdure.training import ranks
from perdure.training.hardware import Hardware
from perdure.training.protocol import Learner
from perdure.training.schedules import Schedule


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
        self.hardware = hardware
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
        losses = self.view.task.objective.losses(self._outputs(self.view, batch), batch.targets)
        return self.total_loss(losses.mean(), batch.examples, batch.weight)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.cursor.step += 1

    def log_likelihoods(self, batch: Batch, sampled: bool) -> Likelihoods:
        objective, outputs = self.view.task.objective, self._outputs(self.view, batch)
        targets = objective.sample(outputs.detach()) if sampled else batch.targets
        return Likelihoods(objective.log_likelihoods(outputs, targets), batch.inputs.get("attention_mask"))

    def counts(self, batch: Batch) -> bool:
        return batch.examples > 0

    @torch.no_grad()
    def score(self, view: TaskView, split: str) -> tuple[float, float]:
        """The mean score and the mean loss over a whole split. Every rank must call it."""
        objective, rows = view.task.objective, len(view.task.splits[split])
        sums = torch.zeros(2, dtype=torch.float64, device=self.device)
        with evaluation_mode(self.network):
            for batch in scoring_batches(view, split, self.settings.eval_batch_size, ranks.rank(), ranks.count()):
                batch = batch.to(self.device)
                outputs = self._outputs(view, batch)
                sums[0] += objective.scores(outputs, batch.targets).double().sum()
                sums[1] += objective.losses(outputs, batch.targets).double().sum()
        score, loss = ranks.total(sums.tolist())
        return score / rows, loss / rows

    def checked_score(self, view: TaskView, split: str) -> float:
        """The mean score, unless the outputs are not numbers, whose argmax would pass for a prediction."""
        score, loss = self.score(view, split)
        if not math.isfinite(loss):
            raise RunError(
                f"The model's outputs on the {split} rows of '{view.task.name}' are not finite, so it has no "
                "score. Training has diverged: lower optimizer.lr, and keep the guard on."
            )
        return score

    @torch.no_grad()
    def probe(self) -> Tensor:
        """The outputs on one fixed validation batch."""
        batch = next(scoring_batches(self.view, "validation", self.settings.eval_batch_size, 0, 1))
        with evaluation_mode(self.network):
            return self._outputs(self.view, batch.to(self.device))

    def _outputs(self, view: TaskView, batch: Batch) -> Tensor:
        with self.hardware.autocast(self.device):
            return view.outputs(self.network, batch.inputs)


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
