"""Methods, the replay buffer, closed-form heads and growth where there are no boundaries."""

import pydoc
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import perdure
from perdure.configuration import shipped
from perdure.configuration.loader import Loader
from perdure.extending import Method, Need
from perdure.method_api.needs import missing_in_a_stream
from perdure.preflight.stream_learners import STREAM_METHODS
from perdure.recording.recorder import Recorder
from perdure.replay.buffer import ReplayBuffer
from perdure.system.errors import UnmetNeed
from perdure.system.seeding import numpy_stream
from support import checkpoint, events, perdure_says, result

DIGITS = ["benchmark.n_tasks=1", "benchmark.max_train_rows=120", "benchmark.max_test_rows=40", "model.pretrain_steps=0"]
DIGITS += ["stream=blurry", "model.hidden=[16]", "train.batch_size=10", "growth=none", "adapter=none", "out=run"]


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(Recorder, "_write_report", lambda *_: None)


@dataclass(eq=False)
class Declares(Method):
    needs = Need.TASK_BOUNDARIES


@dataclass(eq=False)
class FreezesUndeclared(Method):
    def end_task(self, context):
        context.network.backbone.requires_grad_(False)


def test_the_methods_that_a_refusal_lists_are_those_whose_declarations_allow_a_stream():
    working = set()
    for name in shipped.options("method"):
        method = pydoc.locate(re.search(r"_target_: (\S+)", (shipped.CONF / f"method/{name}.yaml").read_text())[1])()
        if not (missing_in_a_stream(method) or Need.LANGUAGE_MODEL in method.needs):
            working.add(name)
    assert working == set(STREAM_METHODS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("method=replay+olora", "method=olora cannot work with stream=blurry: .* ends of tasks.*: ewc_pp, replay"),
        ("method=ewc", "method=ewc cannot .* a pass over each task"),
        (f"method=finetune method._target_={__name__}.Declares", "ends of tasks"),
        ("method=finetune head=lda", "head=lda with method=finetune .* Use method=frozen"),
        ("method=finetune head.align=true", "head.align=true cannot"),
        ("method=finetune growth=width growth.trial=true", "growth.trial cannot"),
        ("benchmark.train_logits=current train.batch_size=1", "no loss"),
    ],
)
@pytest.mark.sampled(2)
def test_what_needs_boundaries_is_refused_before_training(settings, message):
    with pytest.raises(perdure.InputError, match=message):
        perdure.run([*DIGITS, *settings.split()])
    assert not Path("run").exists()


def test_a_method_that_changes_what_trains_without_saying_so_is_stopped():
    method = ["method=finetune", f"method._target_={__name__}.FreezesUndeclared", "stream.consolidate_every=20"]
    with pytest.raises(UnmetNeed, match=r"should declare Need\.TASK_BOUNDARIES"):
        perdure.run([*DIGITS, *method])


def test_ewc_pp_consolidates_by_the_count_of_rows_alone():
    """The batches from rows 50 and 90 are the first after 45 and 90 rows. The penalty is zero at its anchor."""
    found = perdure.run([*DIGITS, "method=ewc_pp", "method.every=1", "stream.consolidate_every=45", "stream=ordered"])
    at_the_anchor = [number for number, step in enumerate(events("run", "step")) if step["penalty"] < 1e-12]
    assert at_the_anchor == [0, 1, 2, 3, 4, 5, 9]
    assert not any("Fisher" in warning for warning in found["warnings"])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("method", ["replay", "agem", "er_ace", "der_pp"])
def test_the_buffer_is_a_reservoir_of_the_rows_that_have_arrived(method, monkeypatch):
    held, drawn_at = {}, ReplayBuffer.drawn_at

    def watched(buffer, step, *arguments):
        held[step] = buffer.rows.tolist()
        return drawn_at(buffer, step, *arguments)

    monkeypatch.setattr(ReplayBuffer, "drawn_at", watched)
    perdure.run([*DIGITS, f"method={method}", "replay.size=15"])
    priorities = numpy_stream(0, "reservoir", "stream").random(120)
    assert held == {step: sorted(np.argsort(priorities[: 10 * step])[:15].tolist()) for step in range(1, 12)}


def test_without_a_buffer_a_blurry_batch_trains_among_its_own_classes():
    """The head is all zeros, and at this rate it stays so. The loss is then the log of the number of classes."""
    losses = {}
    for logits in ("auto", "seen"):
        still = ["method=frozen", "head=linear", "optimizer.lr=1e-12"]
        perdure.run([*DIGITS, *still, f"benchmark.train_logits={logits}", f"out={logits}"])
        losses[logits] = np.exp([step["loss"] for step in events(logits, "step")])
    perdure.run([*DIGITS, "head=ncm", "evaluation.predictions=true"])
    lines = Path("run/online_predictions.jsonl").read_text().splitlines()
    labels = [line.partition('"target"')[2].partition(",")[0] for line in lines if '"target"' in line]
    assert losses["auto"] == pytest.approx([len(set(labels[at : at + 10])) for at in range(0, 120, 10)], rel=1e-4)
    assert losses["seen"] == pytest.approx([len(set(labels[: at + 10])) for at in range(0, 120, 10)], rel=1e-4)


@pytest.mark.parametrize(
    "more", ["stream=blurry train.batch_size=100", "stream=ordered stream.delay=13 train.batch_size=100"]
)
def test_a_closed_form_head_ends_as_the_one_of_all_rows_at_once(more):
    pixels = [*DIGITS, "model.hidden=[]", "head=lda", "method=frozen", "benchmark.scenario=class"]
    pixels += ["benchmark.max_train_rows=null", "benchmark.validation_fraction=0"]
    found = perdure.run([*pixels, *more.split()])
    perdure.run([*pixels, "stream=none", "out=whole"])
    ours, theirs = (next(iter(checkpoint(folder)["head_sums"]["sums"].values())) for folder in ("run", "whole"))
    by_label = [theirs["labels"].index(label) for label in ours["labels"]]
    torch.testing.assert_close(ours["by_class"], theirs["by_class"][:, by_label])
    torch.testing.assert_close(ours["outer"], theirs["outer"])
    assert found["matrix"] == result("whole")["matrix"] and found["metrics"]["online_accuracy"] > 0.4
    passes = found["cost"]["rows_forward"] / found["rows"]["stream"]["train"]
    assert (passes, found["cost"]["rows_backward"]) == (2 if "delay" in more else 1, 0)


def test_growth_fires_when_the_loss_of_arriving_rows_stops_falling():
    plateau = ["growth=width", "train.validate_every=2", "growth.min_delta=1e9", "growth.patience=1"]
    found = perdure.run([*DIGITS, "method=ewc_pp", "stream.consolidate_every=30", *plateau])
    assert [event["step"] for event in found["growth"]] == [4, 8]
    assert all(event["output_change"] < 1e-5 and not event["steps_rolled_back"] for event in found["growth"])
    assert all(event["amount"] > 0 for event in found["growth"])


@pytest.mark.parametrize(
    ("settings", "method", "head"),
    [
        ("stream=blurry", "frozen", "kda"),
        ("stream=ordered benchmark=clinc model.name=other", "frozen", "kda"),
        ("stream=blurry benchmark=split_mnist head=lda", "frozen", "lda"),
        ("stream=blurry benchmark=cifar100 method=replay", "replay", "linear"),
        ("stream=blurry benchmark=clinc adapter.rank=4", "ewc_pp", "auto"),
        ("stream=blurry benchmark=cifar100 model=resnet18 head=linear", "ewc_pp", "linear"),
        ("stream=blurry benchmark=cifar100 model=resnet18", "ewc_pp", "linear"),
        ("experiment=online_cifar100", "replay", "linear"),
    ],
)
@pytest.mark.sampled(4)
def test_a_closed_form_head_is_the_default_unless_training_is_asked_for(settings, method, head):
    chosen = Loader().compose(settings.split()).hydra.runtime.choices
    assert (chosen.method, chosen.head) == (method, head)
    assert (chosen.adapter == "none") == ("resnet18" in settings or "online" in settings or "mnist" in settings)


@pytest.mark.parametrize("method", ["finetune", "frozen"])
def test_new_classes_start_at_zero_only_on_a_frozen_backbone(method):
    """Nothing moves at this rate, so the head ends as it started."""
    perdure.run([*DIGITS, f"method={method}", "head=linear", "optimizer.lr=1e-12", "benchmark.max_train_rows=30"])
    (weight,) = (one for name, one in checkpoint("run")["weights"].items() if re.fullmatch(r"heads.*weight", name))
    assert len(weight) > 2 and (weight.norm(dim=1) < 1e-6).tolist() == [method == "frozen"] * len(weight)


def test_the_blurry_experiment_learns_ones_own_texts_and_keeps_none(on_text, text_tasks, capsys):
    found = perdure.run(["experiment=blurry", *on_text[1:3], "out=run"])
    assert found["metrics"]["last_accuracy"] > 0.9 and found["steps"]["taken"] == 0
    assert checkpoint("run")["stream"]["listeners"] == {"ClosedFormUpdates": {}}
    perdure_says(capsys, "update", "run", text_tasks / "weather", "--out", "updated")
    assert result("updated")["status"] == "finished"
