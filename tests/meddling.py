"""Methods and an optimiser from outside the package that do what the shipped ones never do."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch

from perdure.callbacks import EWCPlusPlus, Method
from perdure.lora import lora_layers
from perdure.training.optimizers import SGD


@dataclass(eq=False)
class Meddler(Method):
    habit: str = "none"

    def __post_init__(self):
        self.kept = {}

    def prepare(self, network):
        if self.habit == "unfreezes at once":
            self._a_base_bias(network).requires_grad_(True)
        for layer in lora_layers(network).values() if self.habit == "freezes A" else ():
            layer.lora_A.requires_grad_(False)

    def on_task_start(self, learner):
        if self.habit == "unfreezes later":
            self._a_base_bias(learner.network).requires_grad_(bool(learner.context.earlier_tasks))
        for layer in lora_layers(learner.network).values() if self.habit == "freezes A" else ():
            layer.keep(2)

    def on_train_start(self, trainer, learner):
        super().on_train_start(trainer, learner)
        if self.habit == "moves statistics":
            torch.nn.Module.train(learner.network.backbone)
        if self.habit == "halves the rate":
            trainer.optimizers[0].param_groups[0]["lr"] /= 2

    def on_train_batch_start(self, trainer, learner, batch, batch_idx):
        if self.habit == "halves each rate":
            trainer.optimizers[0].param_groups[0]["lr"] /= 2
        for name in ("replay", "loss", "step") if self.habit == "takes names" else ():
            learner.add_loss(name, torch.tensor(7.0))
        if self.habit == "keeps batches":
            self.kept[learner.task_name] = batch
        if self.habit == "keeps a set":
            self.kept = {"seen": {1, 2}}

    def on_step_end(self, trainer, learner):
        if self.habit == "logs":
            learner.log_dict({"twice": torch.tensor(2.0 * learner.context.task_step)})
        if self.habit == "halves the rate too late":
            trainer.optimizers[0].param_groups[0]["lr"] /= 2
        if self.habit == "stops":
            trainer.should_stop = True

    @torch.no_grad()
    def on_task_end(self, learner):
        if self.habit == "rewrites":
            self._a_base_bias(learner.network).data.add_(0.5)
        for task, batch in self.kept.items() if self.habit == "keeps batches" else ():
            learner.log(f"likelihood of {task}", learner.log_likelihoods(batch, sampled=False).values.sum())

    @contextmanager
    def serving(self, learner, task):
        factors = [layer.lora_B.data for layer in lora_layers(learner.network).values()] * (self.habit == "serves half")
        for factor in factors:
            factor /= 2
        yield True
        for factor in factors:
            factor *= 2

    def state_dict(self):
        return {"kept": dict(self.kept)}

    def load_state_dict(self, state_dict):
        self.kept = state_dict["kept"]

    @staticmethod
    def _a_base_bias(network):
        return next(iter(lora_layers(network).values())).base.bias


@dataclass(eq=False)
class Validates(Method):
    def on_validation_end(self, trainer, learner):
        raise AssertionError


@dataclass
class TwoRates(SGD):
    """The first tensor stands still."""

    def build(self, parameters):
        return torch.optim.SGD([{"params": parameters[:1], "lr": 0.0}, {"params": parameters[1:]}], self.lr)


@dataclass(eq=False)
class Noting(EWCPlusPlus):
    """Notes what it saw at the last step of each task."""

    def __post_init__(self):
        super().__post_init__()
        self.last = {}

    def on_train_batch_start(self, trainer, learner, batch, batch_idx):
        super().on_train_batch_start(trainer, learner, batch, batch_idx)
        self.last[learner.task_name] = [learner.global_step, trainer.is_global_zero, int(batch.targets[0])]

    def state_dict(self):
        return super().state_dict() | {"last": dict(self.last)}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.last = state_dict["last"]
