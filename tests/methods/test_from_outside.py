"""What a method or an optimiser from outside asks of a run takes effect or is named."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Trainer

import perdure
from meddling import WithLightningsHook
from perdure.adapters.lora import LoRA
from perdure.callbacks import Combined, DarkReplay, Frozen, Learner, Method, fit_task
from perdure.heads.base import LinearHead
from perdure.lightning.trainer import quiet_lightning
from perdure.online import OnlineLearner
from perdure.settings.schema import component
from perdure.storage.migrations import migrated_config
from support import CONF, QUICK, assert_close, assert_same_run, checkpoint, events, interrupt, perdure_says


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


def test_a_methods_own_rate_takes_effect_under_the_schedule():
    halved, plain = run("halves each rate", "optimizer.lr=0.25"), run("none", "optimizer.lr=0.125")
    assert_close(checkpoint(halved["folder"])["weights"], checkpoint(plain["folder"])["weights"])
    assert not halved["warnings"]


def test_a_parameter_group_keeps_its_own_rate():
    folder = run("none", "optimizer=sgd", "optimizer._target_=meddling.TwoRates", "optimizer.lr=0.1")["folder"]
    first, last = (perdure.load(folder, after, trust=True).backbone.layers[0] for after in ("perm1", "perm2"))
    assert first.lora_A.equal(last.lora_A) and not first.lora_B.equal(last.lora_B)


@pytest.mark.parametrize(
    ("hook", "instead"),
    [
        ("on_train_start", "begin_task"),
        ("on_task_start", "begin_task"),
        ("on_before_optimizer_step", "transform_gradients"),
        ("on_step_end", "after_step"),
        ("on_validation_end", "after_step or end_task"),
        ("on_growth", "after_growth"),
        ("on_task_end", "end_task"),
        ("serving", "weights_for"),
    ],
)
def test_an_old_hook_is_refused_with_its_replacement(hook, instead):
    old = type("Old", (Method,), {hook: lambda *_: None})()
    for method in (old, Combined(new=Method(), old=old)):
        with pytest.raises(perdure.InputError, match=f"Old overrides {hook}, .* Override {instead} instead"):
            method.check_hooks()


def test_a_method_with_lightnings_hooks_is_refused_in_a_run_and_online():
    Path("mine/method").mkdir(parents=True)
    Path("mine/method/old.yaml").write_text("_target_: meddling.WithLightningsHook")
    refusal = "WithLightningsHook overrides on_train_batch_start.*loss_terms"
    with pytest.raises(perdure.InputError, match=refusal):
        perdure.run([*QUICK, "method=old"], "mine")
    with pytest.raises(perdure.InputError, match=refusal):
        OnlineLearner(perdure.run(QUICK)["folder"], ["method=old"], trust=True, config_dir="mine")


def test_a_method_with_lightnings_hooks_is_refused_in_a_users_trainer_and_by_fit_task():
    class Own(Learner):
        network = torch.nn.Linear(2, 2)
        log_likelihoods = training_step = configure_optimizers = lambda *_: None

    rows, trainer = [torch.ones(1, 2)], partial(Trainer, logger=False, enable_checkpointing=False)
    with quiet_lightning():
        with pytest.raises(perdure.InputError, match="WithLightningsHook overrides"):
            trainer(max_steps=1, callbacks=[WithLightningsHook()]).fit(Own(), rows)
        with pytest.raises(perdure.InputError, match="WithLightningsHook overrides"):
            fit_task(Own(), rows, steps=1, trainer=trainer, method=WithLightningsHook())


def test_a_term_overwrites_neither_the_buffers_nor_a_field_of_the_log():
    ours, plain = (events(run(habit, "replay.size=20")["folder"], "step")[-1] for habit in ("takes names", "none"))
    assert ours == plain | {"replay": 7, "replay+": plain["replay"], "loss+": 7, "step+": 7}


@pytest.mark.parametrize("name", ["lwf", "olora", "der_pp", "gpm"])
def test_a_copy_of_a_shipped_method_learns_the_same_from_outside(name, monkeypatch):
    Path(f"copied_{name}.py").write_text((Path(perdure.__file__).parent / f"methods/{name}.py").read_text())
    monkeypatch.syspath_prepend(Path.cwd())
    settings = [*QUICK, f"method={name}", "benchmark.scenario=task"]
    shipped = perdure.run(settings)["folder"]
    target = yaml.safe_load(Path(shipped, "config.yaml").read_text())["method"]["_target_"]
    copied = perdure.run([*settings, f"method._target_={target.replace('perdure.methods.', 'copied_')}"])
    assert_same_run(copied["folder"], shipped)


RELEASED_COPY = """
from dataclasses import dataclass
from perdure.methods.fisher_method import FisherMethod

@dataclass(eq=False)
class Copied(FisherMethod):
    gamma: float = 1.0
    decay: float = 0.999
    every: int = 10

    def end_task(self, context):
        self._consolidate(context, self._measure(context, context.task_batches()), self.gamma)
"""


def test_a_copy_of_a_released_fisher_method_takes_its_stored_settings_and_measures(monkeypatch):
    Path("copied_fisher.py").write_text(RELEASED_COPY)
    monkeypatch.syspath_prepend(Path.cwd())
    stored = yaml.safe_load((Path(__file__).parents[1] / "stored/format1/finished/config.yaml").read_text())
    stored["method"]["_target_"] = "copied_fisher.Copied"
    method = component("method", Method, migrated_config(stored)["method"])
    assert (method.calibrate, method.shrinkage) == (False, 0)
    Path("mine/method").mkdir(parents=True)
    Path("mine/method/copied.yaml").write_text("_target_: copied_fisher.Copied")
    run = perdure.run([*QUICK, "method=copied"], config_dir="mine")
    assert checkpoint(run["folder"])["method"]["terms"][0]["fisher"]


def test_a_subclass_must_make_its_parents_promises_itself():
    for parent, promise in [
        (Frozen, "leaves_base_alone"),
        (DarkReplay, "survives_replaced_weights"),
        (LoRA, "leaves_base_alone"),
        (LoRA, "starts_as_identity"),
        (LinearHead, "has_class_vectors"),
    ]:
        assert getattr(parent, promise) and not getattr(type("Mine", (parent,), {}), promise)
        assert getattr(type("Mine", (parent,), {promise: True}), promise)
    assert not Combined(ours=Frozen(), mine=Method()).leaves_base_alone


def test_the_promise_gets_a_method_the_cache_of_frozen_features(on_text):
    rows = []

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding) and not module.weight.is_meta:
            rows[-1] += len(inputs[0])

    settings = [*on_text, "method=frozen", "head=linear", "train.steps_per_task=12"]
    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        silent, promising = (
            rows.append(0) or perdure.run([*settings, f"method._target_=meddling.{name}"])
            for name in ("FrozenToo", "FrozenAndPromising")
        )
    assert rows[1] < rows[0] / 2
    assert silent["matrix"] == promising["matrix"]


def test_a_method_declares_its_memory_and_its_idle_settings(capsys):
    settings = [*QUICK, "method=lwf+si", "method.si._target_=meddling.Declaring", "method.si.damping=0.5"]
    planned = json.loads(perdure_says(capsys, "plan", "--json", *settings))
    assert planned["memory_parts"]["earlier tasks"] == 2 * 1000
    assert "method.si.damping has no effect: it is for method.si.strength=0." in perdure.run(settings)["warnings"]
