"""Building a run's tasks and network from its config. Whatever is wrong with them shows here, before training."""

import hashlib
import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from perdure.errors import InputError
from perdure.experiment.config import RunConfig
from perdure.models.network import DataShape, Network, Pretraining
from perdure.seeding import derive, reseed
from perdure.tasks.batches import StepPlan
from perdure.tasks.benchmark import TaskData
from perdure.tasks.rows import NumberRows
from perdure.tasks.sequence import SHARED_HEAD, Task, TaskSequence, plan_heads
from perdure.training.state import frozen_names, load_weights

log = logging.getLogger(__name__)


@dataclass
class Parts:
    sequence: TaskSequence
    network: Network
    frozen_base: frozenset[str]  # the tensors that never train, and that no checkpoint holds
    base_fingerprint: str
    made_base: dict[str, Tensor] | None  # the base's weights, if they can be had from nowhere but this run


def load_tasks(config: RunConfig) -> list[TaskData]:
    """The tasks of the runs that this one continues, then those of its own benchmark that are new."""
    tasks: dict[str, TaskData] = {}
    for benchmark in [*config.earlier, config.benchmark]:
        learned = len(tasks)
        for task in benchmark.tasks(config.data_path):
            if tasks.setdefault(task.name, task).fingerprint != task.fingerprint:
                raise InputError(f"init_from has learned another task named '{task.name}'. Rename the new one.")
        if len(tasks) == learned:
            raise InputError(
                f"init_from has learned all of these tasks: {', '.join(tasks)}. "
                "Give it new ones, with benchmark.n_tasks, benchmark.order or benchmark.path."
            )
    return list(tasks.values())


def check(config: RunConfig, tasks: list[TaskData]) -> None:
    """Try the model's structure against the tasks and the other components, without loading its weights."""
    network = config.model.build(_shape(config, tasks), weights=False)
    config.adapter.apply(network.backbone, network.default_targets())
    config.growth.check(network)
    config.method.check(network)
    if config.model.pretraining() and not config.earlier and config.benchmark.pretraining() is None:
        raise InputError("This benchmark has no data to pretrain on. Set model.pretrain_steps=0.")


def build(config: RunConfig, tasks: list[TaskData], stored_base: dict[str, Tensor] | None = None) -> Parts:
    reseed(config.seed, "model")
    network = config.model.build(_shape(config, tasks))
    if stored_base is not None:
        load_weights(network.backbone.state_dict(), stored_base)
    elif (recipe := config.model.pretraining()) and (data := [*config.earlier, config.benchmark][0].pretraining()):
        _pretrain(network, recipe, data, config.seed)
    made_base = None if network.source else {k: v.clone() for k, v in network.backbone.state_dict().items()}

    reseed(config.seed, "adapter")
    config.adapter.apply(network.backbone, network.default_targets())
    base = {name: parameter for name, parameter in network.named_parameters() if not parameter.requires_grad}
    fingerprint = _fingerprint(base)
    if config.trainer.precision == "bf16-true":
        for parameter in base.values():
            parameter.data = parameter.data.bfloat16()

    benchmark = config.benchmark
    encoded = [Task.encode(task, network) for task in tasks]
    for task in encoded:
        if truncated := sum(rows.truncated_rows() for rows in task.splits.values()):
            log.warning(
                "Task '%s': %d rows are cut to %d tokens (model.max_length).",
                task.name,
                truncated,
                network.max_length,
            )
    sequence = TaskSequence(encoded, plan_heads(tasks, benchmark.scenario), benchmark.scenario, benchmark.train_logits)
    return Parts(sequence, network, frozen_names(network), fingerprint, made_base)


def _shape(config: RunConfig, tasks: list[TaskData]) -> DataShape:
    widths = {task.train.x.shape[1] if isinstance(task.train, NumberRows) else None for task in tasks}
    if len(widths) > 1:
        raise InputError("One model must read all tasks, but their rows differ in kind or in width.")
    heads = plan_heads(tasks, config.benchmark.scenario)
    return DataShape(widths.pop(), len(heads[SHARED_HEAD]) if config.benchmark.scenario == "domain" else None)


def _pretrain(network: Network, recipe: Pretraining, data: TaskData, seed: int) -> None:
    """Train the whole backbone, through a head that is then thrown away if it has no output of its own."""
    rows = data.train.encode(network)
    plan = StepPlan(rows, recipe.batch_size, derive(seed, "pretraining"))
    head = torch.nn.Identity() if network.has_output else torch.nn.Linear(network.width, len(data.labels))
    optimizer = torch.optim.Adam([*network.parameters(), *head.parameters()], recipe.lr, fused=True)
    with torch.enable_grad():
        for step in range(recipe.steps):
            indices = plan.indices(step)
            data.objective.losses(head(network.features(rows.inputs(indices))), rows.targets[indices]).mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def _fingerprint(tensors: dict[str, torch.nn.Parameter]) -> str:
    """A hash of a spread sample of each tensor: enough to tell two models apart, and instant at any size."""
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        sample = tensor.detach().flatten()[:: tensor.numel() // 1024 + 1]
        digest.update(f"{name}{list(tensor.shape)}".encode() + sample.float().numpy().tobytes())
    return digest.hexdigest()[:16]
