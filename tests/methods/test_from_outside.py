"""What a method or an optimiser from outside asks of a run, or of `fit_task`, takes effect or is named."""

from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader, TensorDataset

import perdure
from perdure.callbacks import EWCPlusPlus, Learner, Likelihoods, Method, fit_task
from perdure.growth.depth import DepthGrowth
from perdure.methods.replay import Replay
from perdure.models.mlp import MLPNetwork
from perdure.training.hardware import quiet_lightning
from support import CONF, QUICK, assert_close, assert_same_run, checkpoint, events, interrupt


def run(habit, *more):
    return perdure.run([*QUICK, "method=meddler", f"method.habit='{habit}'", *more], CONF)


@pytest.mark.parametrize(
    "scenario",
    [["benchmark.scenario=task"], ["benchmark.scenario=class", "benchmark.train_logits=current"]],
    ids=["task", "class"],
)
def test_a_kept_batch_is_scored_with_its_own_head_and_can_be_checkpointed(scenario):
    settings = [*QUICK, "method=meddler", "method.habit='keeps batches'", "benchmark.repeated_labels=apart", *scenario]
    perdure.run([*settings, "out=whole"], CONF)
    model, logged = perdure.load("whole", trust=True), {e["name"]: e["value"] for e in events("whole", "log")}
    for task, batch in checkpoint("whole")["method"]["kept"].items():
        logits = model.network.heads.named(task)(model.network.features(batch.inputs))
        expected = -torch.nn.functional.cross_entropy(logits, batch.targets, reduction="sum")
        assert logged[f"likelihood of {task}"] == pytest.approx(expected.item(), rel=1e-5)
    interrupt([*settings, "out=run"], 25, CONF)
    perdure.resume("run", trust=True)
    assert_same_run("run", "whole")


def test_state_that_cannot_be_stored_is_named():
    with pytest.raises(perdure.InputError, match=r"cannot hold the set at method/kept/seen.*state_dict"):
        run("keeps a set")


def test_logged_numbers_reach_the_events_and_the_report():
    folder = run("logs", "benchmark.n_tasks=1")["folder"]
    assert [(e["name"], e["value"]) for e in events(folder, "log")] == [("twice", 2 * step) for step in range(1, 21)]
    assert "logged-twice" in Path(folder, "report.html").read_text()


@pytest.mark.parametrize("habit", ["halves the rate", "halves each rate"])
def test_a_methods_own_rate_takes_effect_under_the_schedule(habit):
    halved, plain = run(habit, "optimizer.lr=0.25"), run("none", "optimizer.lr=0.125")
    assert_close(checkpoint(halved["folder"])["weights"], checkpoint(plain["folder"])["weights"])
    assert not halved["warnings"]


def test_a_parameter_group_keeps_its_own_rate():
    folder = run("none", "optimizer=sgd", "optimizer._target_=meddling.TwoRates", "optimizer.lr=0.1")["folder"]
    first, last = (perdure.load(folder, after, trust=True).backbone.layers[0] for after in ("perm1", "perm2"))
    assert first.lora_A.equal(last.lora_A) and not first.lora_B.equal(last.lora_B)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["halves the rate too late"], "parameter group's lr"),
        (["stops", "train.steps_per_task=2"], "trainer.should_stop"),
        (["none", "~method.habit", "method._target_=meddling.Validates"], "on_validation_end"),
    ],
)
def test_what_a_run_cannot_honour_is_named(settings, named):
    assert [named in warning for warning in run(*settings)["warnings"]] == [True]


class Own(Learner):
    def __init__(self):
        super().__init__()
        self.network = MLPNetwork([4, 6, 3], True, 0, 1)

    def log_likelihoods(self, batch, sampled):
        return Likelihoods(self.network({"x": batch[0]}).log_softmax(-1).gather(1, batch[1][:, None])[:, 0])

    def training_step(self, batch, index):
        return self.total_loss(-self.log_likelihoods(batch, False).values.mean(), len(batch[0]))

    def validation_step(self, batch, index):
        self.log("val_loss", 1.0)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(learner, make=partial, callbacks=(), **parts):
    rows = DataLoader(TensorDataset(torch.randn(8, 4), torch.arange(8) % 3), batch_size=4)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    with quiet_lightning():
        return fit_task(learner, rows, rows, steps=8, trainer=make(Trainer, callbacks=callbacks, **quiet), **parts)


class Counter(Callback):
    batches = 0

    def on_train_batch_end(self, *_):
        self.batches += 1


def ignoring_ours(kind, **settings):
    return lambda max_steps, callbacks: kind(max_steps=max_steps, **settings)


@pytest.mark.parametrize("make", [partial, ignoring_ours])
def test_fit_task_runs_the_users_callbacks_and_its_own(make):
    counter, method = Counter(), EWCPlusPlus(space="factors", every=1)
    fit(Own(), make, [counter], method=method)
    assert counter.batches == 8 and method.elastic.fisher


def test_fit_task_tells_the_method_of_growth_and_prepares_it_once():
    class Listener(Method):
        def __init__(self):
            self.heard = []

        def prepare(self, network):
            self.heard.append("prepare")

        def on_growth(self, learner, change):
            self.heard += change.inserted

    learner, method, growth = Own(), Listener(), DepthGrowth(patience=1, cooldown=0, max_events=2, min_steps_left=1)
    assert [fit(learner, method=method, growth=growth) for _ in range(2)] == [2, 0]
    assert method.heard == ["prepare", "backbone.inserted.0", "backbone.inserted.1"]


def test_fit_task_says_that_it_rehearses_nothing(warnings):
    fit(Own(), method=Replay())
    assert "Replay.rehearsal has no effect" in warnings()
