"""The Fisher from a pass at a task's end, and the strength that is calibrated on it."""

from dataclasses import dataclass

import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import perdure
from perdure.callbacks import EWCPlusPlus, Learner, Likelihoods
from perdure.lightning.trainer import quiet_lightning
from perdure.lora import inject
from perdure.method_api import fisher_scale
from support import GROWING, QUICK, Command, assert_same_run, checkpoint, interrupt, result

# So few rows that the model grows confident, which lifts the scale above its floor.
CONFIDENT = [*QUICK, "optimizer.lr=0.02", "adapter.rank=16", "adapter.alpha=32", "benchmark.max_train_rows=31"]
CONFIDENT += ["train.steps_per_task=40"]


class Logistic(Learner):
    """Its logits are linear in its weights. Its loss is a mean over `terms`, as a language model's is over tokens."""

    def __init__(self, terms=1):
        super().__init__()
        self.network, self.terms, self.measured_rows = nn.Linear(3, 4, bias=False), terms, 0

    def log_likelihoods(self, batch, sampled):
        self.measured_rows += len(batch[0]) * sampled
        return Likelihoods(-nn.functional.cross_entropy(self.network(batch[0]), batch[1], reduction="none"))

    def mean_loss_of(self, batch):
        return super().mean_loss_of(batch) / self.terms

    def training_step(self, batch, index):
        return self.total_loss(self.mean_loss_of(batch), len(batch[0]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def learn(module, method, batches, epochs=3):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet["enable_model_summary"] = False
    with quiet_lightning():
        Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[method], **quiet).fit(module, batches)
    method.on_task_end(module)


def task(seed, rows=32, batch_size=8):
    x = torch.randn(rows, 3, generator=torch.Generator().manual_seed(seed))
    return x, DataLoader(TensorDataset(x, (x[:, seed % 3] > 0).long() + seed % 2), batch_size)


@pytest.mark.parametrize("terms", [1, 5])
def test_the_penalty_predicts_the_divergence_of_going_back_in_the_units_of_the_loss(terms, monkeypatch):
    monkeypatch.setattr(fisher_scale, "CALIBRATED_STRENGTH", 0.01)  # so that the scale is above its floor
    torch.manual_seed(0)
    module, method = Logistic(terms), EWCPlusPlus(strength=0.01, gamma=0.0, directions=4)
    weight = module.network.weight
    for seed, margin in ((0, 6), (1, 1)):  # the second task's way back is to the anchor
        (x, loader), start = task(seed), weight.detach().clone()
        learn(module, method, loader)
        learned = weight.detach().clone()
        now, before = ((x @ one.T).log_softmax(-1) for one in (learned, start))
        weight.data = start
        penalty = method.elastic.value(module.network, method.strength)
        weight.data = learned
        divergence = (now.exp() * (now - before)).sum(1).mean().item()
        assert penalty.item() == pytest.approx(margin * divergence / terms, rel=1e-3)


@pytest.mark.parametrize(("terms", "lr"), [(1, 1e-3), (5, 1e-3), (1, 0.0)])
def test_a_task_that_hardly_moves_the_weights_keeps_its_fisher_for_each_term_of_its_loss(terms, lr):
    torch.manual_seed(0)
    module, method = Logistic(terms), EWCPlusPlus()
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr=lr)
    learn(module, method, task(0)[1], epochs=1)
    assert method.fisher_scales == pytest.approx([1 / terms])


@pytest.mark.parametrize(("rows", "measured"), [(40, 40), (640, 96), (4000, 320), (16_000, 1024)])
def test_the_pass_has_a_budget_of_rows(rows, measured):
    module = Logistic()
    learn(module, EWCPlusPlus(), task(0, rows, batch_size=32 if rows < 10_000 else 1024)[1], epochs=1)
    assert module.measured_rows == measured


@dataclass
class Rows:
    x: torch.Tensor
    labels: torch.Tensor

    def __getitem__(self, index):
        return (self.x, self.labels)[index]


@pytest.mark.parametrize(
    "packed",
    [Rows, lambda x, y: {"task": 1, 0: x, 1: y}, lambda x, y: {"text": len(x) * [100 * "a"], 0: x, 1: y}],
    ids=["dataclass", "number first", "text first"],
)
def test_the_pass_counts_the_rows_of_any_batch(packed):
    module, rows = Logistic(), task(0, rows=160)[1].dataset
    loader = DataLoader(rows, 32, collate_fn=lambda some: packed(*default_collate(some)))
    learn(module, EWCPlusPlus(), loader, epochs=1)
    assert module.measured_rows == 96


@pytest.mark.parametrize("once", [iter, lambda loader: (batch for batch in loader)], ids=["iterator", "generator"])
def test_a_loader_that_cannot_start_again_gets_the_moving_average(once):
    module, method = Logistic(), EWCPlusPlus()
    learn(module, method, once(task(0, rows=96)[1]), epochs=1)
    assert (module.measured_rows, method.fisher_scales) == (16, [])
    assert method.elastic.fisher


def test_calibration_only_scales_the_fisher_and_a_moving_average_goes_without():
    overrides = [*CONFIDENT, "growth=none", "benchmark.n_tasks=1"]
    scaled, plain = perdure.run(overrides), perdure.run([*overrides, "method.calibrate=false"])
    (scale,) = scaled["fisher_scales"]
    ours, theirs = (checkpoint(run["folder"])["method"]["terms"][0]["fisher"] for run in (scaled, plain))
    for key in ("backbone.layers.0/g_rest", "backbone.layers.0/x_rest"):
        torch.testing.assert_close(ours[key], theirs[key] * (scale if "g_" in key else 1))
    assert scale > 1 and "fisher_scales" not in plain | perdure.run([*overrides, "method.every=10"])


def test_a_head_that_is_trained_among_its_own_classes_doubles_the_scale():
    classes = [*QUICK, "benchmark.scenario=class", "benchmark.repeated_labels=apart", "head=linear", "growth=none"]
    own, seen = (perdure.run([*classes, f"benchmark.train_logits={logits}"]) for logits in ("current", "seen"))
    assert own["fisher_scales"][0] == 2 * seen["fisher_scales"][0]


def test_it_resumes_through_growth():
    overrides = [*CONFIDENT, *GROWING, "growth=width"]
    whole = perdure.run(overrides)
    interrupt([*overrides, "out=run"], step=15)
    perdure.resume("run")
    assert_same_run("run", whole["folder"])
    assert whole["growth"] and result("run")["fisher_scales"] == whole["fisher_scales"]
    assert len(whole["fisher_scales"]) == 2 and max(whole["fisher_scales"]) > 1
    assert result("run")["input_overlaps"] == whole["input_overlaps"] and 0 < whole["input_overlaps"][0] < 0.5


def test_two_ranks_calibrate_as_one_does():
    overrides = [*CONFIDENT, "growth=none", "method.labels=observed", "optimizer=sgd", "train.batch_size=31"]
    overrides += ["optimizer.lr=0.1"]
    command = Command("run", *overrides, "trainer.accelerator=cpu", "trainer.devices=2", "out=two")
    one = perdure.run(overrides)
    command.expect(0)
    for key in ("fisher_scales", "input_overlaps"):
        assert result("two")[key] == pytest.approx(one[key], rel=1e-2)
    assert max(one["fisher_scales"]) > 1


def test_its_state_for_the_q_and_v_of_llama_7b_is_under_200_mb():
    with torch.device("meta"):
        network = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(64)))
        inject(network, [str(number) for number in range(64)])
    assert 150e6 < EWCPlusPlus().memory_needs(network, tasks=15).state < 200e6
