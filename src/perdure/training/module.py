"""The one Lightning module, which serves every model and method, and the `train` config section."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from perdure import heartbeat
from perdure.errors import InputError, check_range
from perdure.fisher.signals import Likelihoods
from perdure.models.network import Network, replaced_forwards, running_statistics
from perdure.seeding import derive, numpy_stream, reseed
from perdure.tasks.batches import StepPlan, step_batches
from perdure.tasks.pool import Mixture, Pool
from perdure.tasks.rows import Batch
from perdure.tasks.sequence import Stage, Task, TaskView, heads_of
from perdure.training import ranks, state
from perdure.training.hardware import Hardware
from perdure.training.optimizers import apply_rate, note_rates_used
from perdure.training.protocol import Learner
from perdure.training.schedules import Schedule
from perdure.training.scoring import Scorer

ENDLESS = 10**12  # the budget of an open-ended task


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
    open_ended: bool = False
    max_seconds: float | None = None
    group_by_length: bool = True
    cache_prefix: bool = True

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
        check_range("train.max_seconds", self.max_seconds, at_least=0)
        if self.max_seconds is not None and not self.open_ended:
            raise InputError("train.max_seconds is the limit of an open-ended run. Add train.open_ended=true.")


@dataclass
class Cursor:
    """Where a task stands. With the seed, this fixes its next rows, random numbers and learning rate."""

    step: int = 0  # steps spent on the task
    schedule_start: int = 0  # the step at which the schedule last began
    end: int | None = None  # the step at which an open-ended task has been ended


class TaskModule(Learner):
    network: Network
    stage: Stage
    view: TaskView  # the stage's first, and nearly always its only one
    #: If it `keeps_features`, the backbone's of the batch under way, for the terms that are added to its loss.
    features: Tensor | None = None
    keeps_features = False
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
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        #: Told of each name and number that a callback gives to `log`.
        self.on_logged: Callable[[str, float], None] = lambda name, number: None

    def set_stage(self, stage: Stage, cursor: Cursor, all_heads: bool) -> None:
        """With `all_heads`, those of earlier tasks train too."""
        self.stage, self.view = stage, stage.views[0]
        self.task_name = stage.name
        self.cursor = cursor
        self.pool = Pool(stage.views)
        seed = derive(self.seed, "batches", stage.name)
        self.plan = StepPlan(self.pool, self.step_size, seed, self.settings.group_by_length)
        self.network.train_heads(heads_of(stage.seen if all_heads else stage.views))
        self._budget = self.budget_for([view.task for view in stage.views])
        self._may_miss_heads = all_heads or len(stage.views) > 1

    @property
    def budget(self) -> int:
        return self._budget if self.cursor.end is None else self.cursor.end

    @property
    def step_size(self) -> int:
        return self.settings.batch_size * self.settings.accumulate

    @property
    def parts(self) -> int:
        """How many batches make a step, over all ranks."""
        return self.settings.accumulate * ranks.count()

    def budget_for(self, tasks: Sequence[Task]) -> int:
        """The steps that these tasks get, trained at once."""
        if self.network.generative and not any(parameter.requires_grad for parameter in self.parameters()):
            return 0
        if self.settings.open_ended:
            return ENDLESS
        if self.settings.steps_per_task:
            return self.settings.steps_per_task * len(tasks)
        rows = sum(task.splits["train"].epoch_size() for task in tasks)
        return self.settings.epochs * math.ceil(rows / self.step_size)

    def validation_loss(self) -> float:
        return fmean(self.scorer.loss(view, "validation") for view in self.stage.views)

    def trained_weights(self) -> dict[str, Tensor]:
        return state.trained_weights(self.network)

    def task_batches(self, max_rows: int | None = None) -> Iterator[Batch]:
        rows = numpy_stream(self.seed, "pass", self.task_name).permutation(len(self.pool))
        rows = rows[: self.pool.epoch_size()][:max_rows]
        if (lengths := self.pool.lengths()) is not None:
            rows = rows[np.argsort(-lengths[rows], kind="stable")]
        for start in range(0, len(rows), self.settings.batch_size):
            indices = rows[start : start + self.settings.batch_size]
            for batch in step_batches(self.pool, indices, 1, ranks.rank(), ranks.count()):
                heartbeat.beat()
                reseed(self.seed, "pass", self.task_name, start, batch.part)
                yield batch.to(self.device)

    def train_dataloader(self) -> "_RemainingBatches":
        return _RemainingBatches(self, self.cursor.step)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer  # it outlives each Trainer, so that growth can keep its moments

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch.to(device)

    def on_fit_start(self) -> None:
        self._forwards = {}  # the network may have grown
        self.train()  # Lightning leaves modes as they are, and pretrained models arrive in evaluation mode
        self._norms = running_statistics(self.network) if ranks.count() > 1 else []

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        # The first hook of a batch, so that what a callback draws is addressed by the step too, and so that a
        # callback has the last word on this batch's learning rate.
        reseed(self.seed, "step", self.task_name, self.cursor.step, batch.part)
        start = self.cursor.schedule_start
        self.lr = self.schedule.rate(self.base_lr, self.cursor.step - start, self.budget - start)
        apply_rate(self.optimizer, self.lr, self.base_lr)
        return batch

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        note_rates_used(self.optimizer)

    def training_step(self, batch: Batch | Mixture, batch_idx: int) -> Tensor:
        with replaced_forwards(self._compiled()), self.network.one_batch():
            loss = self.scorer.mixed_loss(batch) if isinstance(batch, Mixture) else self._mean_loss(batch)
        of_batch, of_weights = self.network.own_losses()
        for name, term in ({name: batch.weight * mean for name, mean in of_batch.items()} | of_weights).items():
            self.add_loss(name, term)
        total = self.total_loss(loss, batch.examples, batch.weight)
        self.features = None
        if self._may_miss_heads:  # DDP would wait for their gradients
            total = total + sum(0 * p.sum() for p in self.network.heads.parameters() if p.requires_grad)
        return total

    def _mean_loss(self, batch: Batch) -> Tensor:
        objective = self.view.task.objective
        if not self.keeps_features:
            return self.scorer.losses(self.view, batch).sum() / objective.terms(batch.targets)
        self.features = self.scorer.features(batch.inputs)
        losses = objective.losses(self.scorer.read(self.view, self.features), batch.targets)
        return losses.sum() / objective.terms(batch.targets)

    def _compiled(self) -> dict[nn.Module, Callable[..., Any]]:
        """For the training pass alone: compiled code would not notice the hooks by which the Fisher is measured."""
        if self.scorer.hardware.compile and not self._forwards:
            self._forwards = {block: torch.compile(block.forward, dynamic=True) for block in self.network.blocks()}
        return self._forwards

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.cursor.step += 1
        note_rates_used(self.optimizer)
        # Each rank has moved these by its own rows. The first rank's are saved, so all must score with them.
        ranks.copy_from_first(buffer for layer in self._norms if layer.training for buffer in layer.buffers())

    def log(self, name: str, value: Any, *args: Any, sync_dist: bool = False, **kwargs: Any) -> None:
        """Lightning's loggers are off in a run, so a logged number becomes an event, at the steps taken so far."""
        value = value.compute() if hasattr(value, "compute") else value  # a torchmetrics Metric
        number = float(value.detach() if isinstance(value, Tensor) else value)
        self.on_logged(name, ranks.total([number])[0] / ranks.count() if sync_dist else number)

    def log_likelihoods(self, batch: Batch | Mixture, sampled: bool) -> Likelihoods:
        if isinstance(batch, Mixture):
            pieces = [self.scorer.likelihoods(view, piece, sampled) for view, piece in batch.pieces]
            return Likelihoods(torch.cat([piece.values for piece in pieces]))
        return self.scorer.likelihoods(self._view_of(batch), batch.to(self.device), sampled)

    def fisher_batches(self, batch: Batch | Mixture) -> list[Batch]:
        pieces = [piece for _, piece in batch.pieces] if isinstance(batch, Mixture) else [batch]
        counted = (replace(piece, examples=min(piece.examples, batch.examples)) for piece in pieces)
        return [part for piece in counted for part in self.scorer.fisher_batches(self._view_of(piece), piece)]

    def _view_of(self, batch: Batch) -> TaskView:
        """A method may have kept the batch from an earlier task, whose head and loss it then needs."""
        return self.view if batch.task in (None, self.view.task.name) else self.stage.training_view(batch.task)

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
            yield from step_batches(module.pool, indices, module.settings.accumulate, ranks.rank(), ranks.count())
