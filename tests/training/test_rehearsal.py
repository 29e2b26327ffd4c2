"""How stored rows reach the model: through BatchNorm with the new rows, in chunks, from workers, and under DDP."""

import copy
import os
from functools import partial

import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import perdure
from perdure.callbacks import DarkReplay, Learner, Likelihoods, Replay, fit_task
from perdure.lightning.trainer import quiet_lightning
from perdure.models.hf.language import LanguageNetwork
from perdure.online import OnlineLearner
from perdure.tasks.pool import Pool
from support import assert_close, checkpoint

FULL = ["adapter=none", "model.classifier=none", "train.batch_size=8", "train.steps_per_task=2", "out=run"]
CLASSES = ["benchmark.scenario=class", "head=linear"]


def rows(task, count=8):
    labels = torch.arange(count) % 2 + 2 * task
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(task + count)) + labels[:, None], labels


def two_tasks():
    sizes = {"train": 8, "validation": 4, "test": 6}
    return {f"t{task}": {split: TensorDataset(*rows(task, n)) for split, n in sizes.items()} for task in range(2)}


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Linear(6, 4))


@pytest.fixture
def normalised_together(monkeypatch):
    """Gives how many rows each pass through a BatchNorm in training mode has had."""
    sizes, original = [], F.batch_norm

    def noting(x, mean, variance, weight, bias, training, *more):
        sizes.extend([len(x)] * training)
        return original(x, mean, variance, weight, bias, training, *more)

    monkeypatch.setattr(F, "batch_norm", noting)
    return sizes


@pytest.mark.parametrize(
    ("method", "together"), [("replay", 12), ("lwf", 12), ("er_ace", 12), ("icarl", 12), ("der_pp", 16)]
)
def test_a_step_normalises_its_new_and_its_stored_rows_together(method, together, normalised_together):
    perdure.run([*FULL, *CLASSES, f"method={method}", "replay.size=4"], model=normalised(), tasks=two_tasks())
    assert normalised_together[-2:] == [together, together]
    assert len(normalised_together) == 4


def test_so_does_a_stream(normalised_together):
    perdure.run([*FULL, "method=replay", "replay.size=4"], model=normalised(), tasks=two_tasks())
    normalised_together.clear()
    learner = OnlineLearner("run", ["method=replay", "replay.size=4", "train.batch_size=2"], trust=True)
    for x in rows(1, 2)[0]:
        learner.learn({"x": x.tolist(), "label": "2", "quality": 1.0, "task": "t1"})
    assert normalised_together == [4]


def test_a_step_of_replay_is_that_of_a_plain_loop_on_the_joined_rows():
    plain = ["optimizer=sgd", "optimizer.momentum=0", "optimizer.weight_decay=0", "optimizer.lr=0.1", "guard=none"]
    settings = [*FULL, *plain, "schedule=constant", "train.steps_per_task=1", "method=replay", "replay.size=8"]
    perdure.run([*settings, "benchmark.scenario=domain"], model=normalised(), tasks=two_tasks())
    first, second = (perdure.load("run", after=task, trust=True).network for task in ("t0", "t1"))
    x, labels = map(torch.cat, zip(rows(0), rows(1), strict=True))
    (2 * F.cross_entropy(first.train()({"x": x}, ["shared"]), labels)).backward()
    torch.optim.SGD(first.parameters(), 0.1).step()
    assert_close(second.state_dict(), first.state_dict(), 1e-5)


class Own(Learner):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def log_likelihoods(self, batch, sampled):
        self.network.task = self.task_name
        return Likelihoods(-F.cross_entropy(self.network(batch[0]), batch[1], reduction="none"))

    def training_step(self, batch, index):
        return self.total_loss(-self.log_likelihoods(batch, False).values.mean(), len(batch[0]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(learner, task, method, **more):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    learner.task_name = f"t{task}"
    with quiet_lightning():
        trainer = partial(Trainer, enable_model_summary=False, **quiet, **more)
        fit_task(learner, DataLoader(TensorDataset(*rows(task)), 8), steps=1, trainer=trainer, method=method)


def test_fit_task_takes_the_same_step():
    learner, method = Own(normalised()), Replay()
    fit(learner, 0, method)
    expected = copy.deepcopy(learner.network)
    expected.zero_grad()
    x, labels = map(torch.cat, zip(rows(0), rows(1), strict=True))
    (2 * F.cross_entropy(expected(x), labels)).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    fit(learner, 1, method)
    assert_close(learner.network.state_dict(), expected.state_dict(), 1e-5)
    assert not any("forward" in vars(module) for module in learner.modules())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_fit_task_joins_both_draws_behind_dropout(precision, normalised_together):
    learner, method = Own(nn.Sequential(nn.Dropout(0.5), *normalised())), DarkReplay()
    for task in range(2):
        fit(learner, task, method, precision=precision)
    assert normalised_together == [8, 24]


class HeadsInside(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
        self.heads = nn.ModuleDict({"t0": nn.Linear(4, 4), "t1": nn.Linear(4, 4)})

    def forward(self, x):
        return self.heads[self.task](self.second(self.first(x)))


def test_fit_task_never_sends_stored_rows_through_another_tasks_head(warnings):
    learner, method = Own(HeadsInside()), Replay()
    fit(learner, 0, method)
    before = learner.network.heads["t0"].weight.clone()
    fit(learner, 1, method)
    assert not learner.network.heads["t0"].weight.equal(before)
    assert "go through BatchNorm apart" in warnings()


def test_stored_rows_of_a_language_model_get_the_chunked_loss(on_text, tiny, monkeypatch):
    whole, original = [], LanguageNetwork.features
    monkeypatch.setattr("perdure.models.hf.language.MANY_LOGITS", 0)
    monkeypatch.setattr(LanguageNetwork, "features", lambda *call: whole.append(call[0].training) or original(*call))
    perdure.run([*on_text, f"model.name={tiny('llama')}", "method=replay", "train.steps_per_task=1"])
    assert not any(whole)


@pytest.mark.parametrize("method", ["replay", "er_ace"])
def test_workers_decode_the_stored_images_too(method, image_tasks, monkeypatch):
    here, original, parent = [], Pool.mixture, os.getpid()
    monkeypatch.setattr(Pool, "mixture", lambda *call: here.append(os.getpid() == parent) or original(*call))
    settings = ["benchmark=files", f"benchmark.path={image_tasks}", "benchmark.augment=crop_flip", f"method={method}"]
    settings += [*FULL, *CLASSES, "benchmark.repeated_labels=apart", "replay.size=6", "train.steps_per_task=4"]
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 4))
    perdure.run([*settings, "trainer.workers=1", "out=workers"], model=model)
    assert not here
    perdure.run([*settings, "trainer.workers=0", "out=alone"], model=model)
    assert here
    assert_close(checkpoint("workers")["weights"], checkpoint("alone")["weights"])


def test_gpm_keeps_the_statistics_of_the_first_task():
    perdure.run([*FULL, "method=gpm"], model=normalised(), tasks=two_tasks())
    first, second = (perdure.load("run", after=task, trust=True).backbone[1] for task in ("t0", "t1"))
    assert first.running_mean.any()
    assert_close(second.state_dict(), first.state_dict())


def test_icarl_compares_its_means_in_float32():
    settings = [*FULL, *CLASSES, "method=icarl", "replay.size=4", "trainer.precision=bf16-mixed"]
    perdure.run(settings, model=normalised(), tasks=two_tasks())
    model = perdure.load("run", trust=True)
    means = torch.cat([head.weight for head in model.network.heads]).double()
    features = torch.randn(50, 4).bfloat16()
    scores = model.scorer.read(model.view(model.tasks[0]), features)
    torch.testing.assert_close(scores.double(), features.double() @ means.T, rtol=0, atol=1e-5)
