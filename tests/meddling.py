"""Methods and an optimiser from outside the package that do what the shipped ones never do."""

from dataclasses import dataclass

import torch

from perdure.callbacks import EWCPlusPlus, Frozen, Method, SynapticIntelligence
from perdure.extending import MemoryNeeds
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

    def begin_task(self, context):
        if self.habit == "unfreezes later":
            self._a_base_bias(context.network).requires_grad_(bool(context.earlier_tasks))
        for layer in lora_layers(context.network).values() if self.habit == "freezes A" else ():
            layer.keep(2)

    def loss_terms(self, context, batch):
        if self.habit == "moves statistics":
            torch.nn.Module.train(context.network.backbone)
        if self.habit == "halves each rate":
            context.optimizer.param_groups[0]["lr"] /= 2
        if self.habit == "keeps batches":
            self.kept[context.task_name] = batch
        if self.habit == "keeps a set":
            self.kept = {"seen": {1, 2}}
        return dict.fromkeys(("replay", "loss", "step"), torch.tensor(7.0)) if self.habit == "takes names" else {}

    def after_step(self, context):
        if self.habit == "logs":
            context.log("twice", 2.0 * context.task_step)

    @torch.no_grad()
    def end_task(self, context):
        if self.habit == "rewrites":
            self._a_base_bias(context.network).data.add_(0.5)
        for task, batch in self.kept.items() if self.habit == "keeps batches" else ():
            context.log(f"likelihood of {task}", context.log_likelihoods(batch).values.sum().item())

    def state_dict(self):
        return {"kept": dict(self.kept)}

    def load_state_dict(self, state_dict):
        self.kept = state_dict["kept"]

    @staticmethod
    def _a_base_bias(network):
        return next(iter(lora_layers(network).values())).base.bias


@dataclass(eq=False)
class ServingHalf(Meddler):
    def end_task(self, context):
        self.kept = {name: weight / 2 for name, weight in context.trained_weights().items() if "lora_B" in name}

    def weights_for(self, task):
        return self.kept


@dataclass(eq=False)
class WithLightningsHook(Method):
    def on_train_batch_start(self, trainer, learner, batch, batch_idx):
        raise AssertionError


@dataclass(eq=False)
class FrozenToo(Frozen):
    pass


@dataclass(eq=False)
class FrozenAndPromising(Frozen):
    leaves_base_alone = True


@dataclass(eq=False)
class Declaring(SynapticIntelligence):
    def memory_needs(self, network, tasks):
        return MemoryNeeds(set_aside=1000 * tasks)

    def unused_settings(self, run):
        return {"method.damping": "it is for method.strength=0"}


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

    def loss_terms(self, context, batch):
        self.last[context.task_name] = [context.task_step, int(batch.targets[0])]
        return super().loss_terms(context, batch)

    def state_dict(self):
        return super().state_dict() | {"last": dict(self.last)}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.last = state_dict["last"]
