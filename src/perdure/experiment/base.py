"""A run's base model, as it is before any adapter: loaded, pretrained or restored, and fingerprinted."""

import hashlib

import torch
from torch import Tensor

from perdure.errors import InputError
from perdure.experiment.config import RunConfig
from perdure.lora.peft_reader import read_tensors
from perdure.models.network import DataShape, Network, Pretraining
from perdure.results.folder import RunFolder
from perdure.seeding import derive, reseed
from perdure.tasks.batches import StepPlan
from perdure.tasks.data import TaskData
from perdure.training.state import load_weights


def build(config: RunConfig, shape: DataShape, stored: dict[str, Tensor] | None) -> Network:
    reseed(config.seed, "model")
    network = config.model.build(shape)
    if stored is not None:
        load_weights(_made(network), stored)
    elif (recipe := config.model.pretraining()) and (data := [*config.earlier, config.benchmark][0].pretraining()):
        _pretrain(network, recipe, data, config.seed)
    return network


def stored(folder: RunFolder) -> dict[str, Tensor] | None:
    return read_tensors(folder.base) if folder.base.exists() else None


def made_tensors(network: Network) -> dict[str, Tensor]:
    """A copy of the weights that the run made, which its folder therefore has to keep."""
    return {name: tensor.clone() for name, tensor in _made(network).items()}


def _made(network: Network) -> dict[str, Tensor]:
    return {k: v for k, v in network.backbone.state_dict().items() if network.made is None or k in network.made}


def fingerprint(network: Network) -> str:
    """A hash of a spread sample of each tensor: enough to tell two models apart, and instant at any size.

    It leaves out names and their order, which transformers changes between versions.
    """
    digests = []
    for tensor in network.backbone.parameters():
        sample = tensor.detach().flatten()[:: tensor.numel() // 1024 + 1]
        digests.append(hashlib.sha256(str(list(tensor.shape)).encode() + sample.float().numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def check_unchanged(trained_on: str, found: str) -> None:
    if trained_on != found:
        raise InputError(
            "The base model has changed since the run began, so its adapter would not fit it. "
            "Point model.name at the weights that the run was trained on."
        )


def lower_precision(network: Network, precision: str) -> None:
    for parameter in network.backbone.parameters() if precision == "bf16-true" else ():
        if not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()


def _pretrain(network: Network, recipe: Pretraining, data: TaskData, seed: int) -> None:
    """Train the whole backbone, through a head that is then thrown away if it has no output of its own."""
    rows = data.train.encode(network)
    plan = StepPlan(rows, recipe.batch_size, derive(seed, "pretraining"))
    head = torch.nn.Identity() if network.has_output else torch.nn.Linear(network.width, len(data.labels))
    optimizer = torch.optim.Adam([*network.parameters(), *head.parameters()], recipe.lr, fused=True)
    with torch.enable_grad():
        for step in range(recipe.steps):
            batch = rows.batch(plan.indices(step))
            data.objective.losses(head(network.features(batch.inputs)), batch.targets).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
