"""One optimiser step on scored examples, with the guard, the schedules and the EWC++ that training uses."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from perdure.errors import NotFinite
from perdure.experiment.config import RunConfig
from perdure.fisher.elastic import ElasticWeights
from perdure.fisher.signals import Likelihoods
from perdure.methods.ewc_pp import EWCPlusPlus
from perdure.models.network import Network
from perdure.online.settings import Stream
from perdure.seeding import borrowed_generators, reseed
from perdure.tasks.rows import Batch
from perdure.tasks.sequence import TaskSequence, TaskView, heads_of
from perdure.training import state
from perdure.training.guard import StepGuard, Verdict, gradient_norm
from perdure.training.optimizers import apply_rate
from perdure.training.protocol import Learner, StepReport
from perdure.training.scoring import Scorer


@dataclass
class Tally:
    steps: int = 0
    skipped_steps: int = 0
    clipped_steps: int = 0
    examples: int = 0  # of the steps taken
    consolidations: int = 0
    loss_sum: float = 0.0
    quality_sum: float = 0.0
    lr: float | None = None  # these three are the last step's
    penalty: float | None = None
    grad_norm: float | None = None
    schedule_step: int = 0
    unconsolidated: int = 0  # examples


class Stepper(Learner):
    """A `Learner` for the method's sake. No Trainer runs it."""

    network: Network

    def __init__(self, network: Network, config: RunConfig, stream: Stream) -> None:
        super().__init__()
        assert isinstance(config.method, EWCPlusPlus)
        self.network, self.config, self.stream, self.method = network, config, stream, config.method
        self.task_name = "the stream"
        self.scorer = Scorer(network, config.trainer, config.train.eval_batch_size)
        self.guard = config.guard if isinstance(config.guard, StepGuard) else None
        self.tally = Tally()
        self.met: list[str] = []  # the tasks on which the guard has seen what a usual loss is
        self._restarts = config.schedule.needs_length()
        self._new_optimizer({})

    def fit_heads(self, sequence: TaskSequence) -> None:
        """Give the network the heads and outputs that `sequence` has gained. They start at zero."""
        moments = state.moments(self.network, self.optimizer)
        with borrowed_generators():
            for name, labels in sequence.head_labels.items():
                self.network.widen_head(name, len(labels))
        self._new_optimizer(moments)

    def take(self, pieces: Sequence[tuple[TaskView, Batch, Tensor]], qualities: Sequence[float]) -> None:
        """The loss is Σ quality·loss over the rows' count. The guard judges it without the qualities."""
        tally, views = self.tally, [view for view, _, _ in pieces]
        self._calibrate(views)
        length = self.stream.schedule_steps
        position = tally.schedule_step % length if self._restarts else tally.schedule_step
        tally.lr = self.config.schedule.rate(self.config.optimizer.lr, position, length)
        apply_rate(self.optimizer, tally.lr, self.config.optimizer.lr)
        self.network.train_heads(heads_of(views))
        self.network.train()
        self.step = StepReport(self.global_step)
        with borrowed_generators(), torch.enable_grad(), self.config.trainer.kernels(self.device):
            reseed(self.stream.seed, "stream", tally.steps + tally.skipped_steps)
            loss = self._backward([(view, batch.to(self.device), q.to(self.device)) for view, batch, q in pieces])
            parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
            if self.guard is None:
                verdict = self.step.verdict = Verdict(float(gradient_norm(parameters)))
            else:
                verdict = self.step.verdict = self.guard.review(parameters, loss, len(qualities))
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.method.after_step(self)

        tally.schedule_step += 1
        tally.penalty, tally.grad_norm = self.step.mean_terms["penalty"], verdict.grad_norm
        if verdict.skipped:
            tally.skipped_steps += 1
            assert self.guard is not None
            self.guard.raise_if_stuck()
            return
        tally.steps += 1
        tally.clipped_steps += verdict.clipped
        tally.examples += len(qualities)
        tally.unconsolidated += len(qualities)
        tally.loss_sum += loss * len(qualities)
        tally.quality_sum += sum(qualities)
        if self.stream.consolidate_every and tally.unconsolidated >= self.stream.consolidate_every:
            self.consolidate()

    def consolidate(self) -> None:
        if self.tally.unconsolidated:
            with self.config.trainer.kernels(self.device):
                self.method.on_task_end(self)
            self.tally.consolidations += 1
            self.tally.unconsolidated = 0

    def start_task(self) -> None:
        self.consolidate()
        self.tally.schedule_step, self.met = 0, []

    def fisher(self) -> dict[str, Tensor]:
        """What consolidating now would store. Nothing changes."""
        term = ElasticWeights(**vars(self.method.elastic))
        if self.method.running:
            term.consolidate(self.network, self.method.running, self.method.gamma, self.method.directions)
        return term.fisher

    def weights(self) -> dict[str, Tensor]:
        """The live tensors that training changes."""
        weights = state.trained_weights(self.network)
        if not torch.stack([tensor.isfinite().all() for tensor in weights.values()]).all():
            raise NotFinite("The weights are no longer finite. Lower optimizer.lr, and keep the guard on.")
        return weights

    def log_likelihoods(self, batch: tuple[TaskView, Batch], sampled: bool) -> Likelihoods:
        return self.scorer.likelihoods(*batch, sampled)

    def fisher_batches(self, batch: tuple[TaskView, Batch]) -> list[tuple[TaskView, Batch]]:
        return [(batch[0], part) for part in self.scorer.fisher_batches(*batch)]

    def learning_state(self) -> dict[str, Any]:
        """All that the next step depends on, but for the weights."""
        return {
            "method": self.method.state_dict(),
            "optimizer": type(self.config.optimizer).__name__,
            "moments": state.moments(self.network, self.optimizer),
            "guard": self.config.guard.state_dict(),
            "met": self.met,
            "tally": asdict(self.tally),
        }

    def load_learning_state(self, stored: dict[str, Any]) -> None:
        """But for the method's, which may have to change its space first."""
        self._new_optimizer(stored["moments"] if stored["optimizer"] == type(self.config.optimizer).__name__ else {})
        self.tally = Tally(**stored["tally"])
        if self.guard is not None and stored["guard"]:
            self.guard.load_state_dict(stored["guard"])
            self.met = list(stored["met"])

    def _backward(self, pieces: Sequence[tuple[TaskView, Batch, Tensor]]) -> float:
        self.method.before_batches(self, [(view, batch) for view, batch, _ in pieces])
        with self.network.one_batch():
            losses = torch.cat([self.scorer.losses(view, batch) for view, batch, _ in pieces])
        terms = sum(view.task.objective.terms(batch.targets) for view, batch, _ in pieces)
        for own in self.network.own_losses():
            for name, term in own.items():
                self.add_loss(name, term)
        weighted = (torch.cat([quality for _, _, quality in pieces]) * losses).sum() / terms
        self.total_loss(weighted, len(losses)).backward()
        return float(losses.detach().sum() / terms)

    def _calibrate(self, views: Sequence[TaskView]) -> None:
        """A task that the stream has not had may begin with losses far above those so far, and that is no explosion."""
        if new := [view for view in views if view.task.name not in self.met]:
            self.met = [*self.met, *(view.task.name for view in new)]
            self.config.guard.start_task(self.scorer.chance_loss(views))

    def _new_optimizer(self, moments: state.Moments) -> None:
        self.network.train_heads(self.network.head_names)
        self.optimizer = self.config.optimizer.build([p for p in self.network.parameters() if p.requires_grad])
        state.load_moments(self.network, self.optimizer, moments)
