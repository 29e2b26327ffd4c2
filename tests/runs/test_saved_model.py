"""The model that is saved is the model that was scored, whatever has changed in it."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers as hf

import perdure
import perdure.online
from perdure.models.network import running_statistics
from support import CONF, QUICK, Command, assert_same_run, checkpoint, interrupt, perdure_says, result

HABITS = ["unfreezes at once", "unfreezes later", "rewrites", "freezes A", "serves half"]
SHIPPED = ["finetune", "ewc_pp", "ewc", "si", "lwf", "replay", "der_pp", "frozen", "joint", "separate"]
GROWS_ONCE = ["growth.min_delta=1e9", "growth.patience=1", "growth.max_events=1", "growth.min_steps_left=1"]
GROWS_ONCE += ["growth.trial=false"]


def meddler(habit):
    target = "ServingHalf" if habit == "serves half" else "Meddler"
    return ["method=meddler", f"method.habit='{habit}'", f"method._target_=meddling.{target}"]


def assert_scores_as_it_did(folder, capsys):
    found, scores = result(folder), json.loads(perdure_says(capsys, "evaluate", folder, "--json", "--trust"))
    assert scores["scores"] == found["matrix"][-1]
    assert scores["validation"]["scores"] == found["validation"]["matrix"][-1]


def assert_has_the_last_weights(folder):
    """Few rows could hide a difference from the scores."""
    loaded = perdure.load(folder, trust=True).network.state_dict()
    weights = checkpoint(folder)["weights"]
    for name in [name for name in weights if ".kept_" in name]:  # which are stored with the ranks that train
        whole = name.replace(".kept_", ".lora_")
        if name not in loaded:
            weights[whole] = torch.cat([weights.pop(name), weights[whole]], dim=int(name.endswith("B")))
    for name, tensor in weights.items():
        assert torch.equal(loaded[name], tensor), name


@pytest.fixture
def on_images(tiny, image_tasks):
    quick = ["benchmark=files", f"benchmark.path={image_tasks}", "train.steps_per_task=4", "train.batch_size=6"]
    return lambda name: [*quick, f"model.name={tiny(name)}", "optimizer.lr=1e-2", "benchmark.max_test_rows=8"]


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.sampled(2)
def test_evaluate_gives_the_last_row_of_the_matrix(seed, on_text, on_images, tiny, capsys):
    draw = random.Random(seed)
    model = ["mlp", "bert", "llama", "resnet", "mobilevit", "mlp"][seed % 6]
    settings = {"mlp": QUICK, "bert": on_text, "llama": [*on_text, f"model.name={tiny('llama')}"]}.get(model)
    settings = [*(settings or on_images(model)), "train.steps_per_task=4", "train.validate_every=1"]
    settings += ["benchmark.max_test_rows=12", f"seed={seed}", f"train.restore_best={draw.random() < 0.5}"]
    has_lora = model != "resnet" and draw.random() < 0.8
    methods = [*SHIPPED, *(["olora", "merge", *HABITS * (model != "llama")] if has_lora else [])]
    method = draw.choice(methods)
    settings += meddler(method) if method in HABITS else [f"method={method}"]
    settings += [] if has_lora else ["adapter=none"]
    growths = ["none", *["rank"] * has_lora]
    if method in ("finetune", "ewc_pp", "ewc", "si", "lwf", "replay", "rewrites", "unfreezes at once"):
        growths += {"mlp": ["depth", "width"], "bert": ["depth"], "llama": ["depth"]}.get(model, [])
    growth = draw.choice(growths)
    settings += [f"growth={growth}", *GROWS_ONCE * (growth != "none")]
    scenario = draw.choice(["task", "domain", *["class"] * (method != "separate")])
    apart = scenario == "class" and model != "llama"  # whose tokenizer has no slash, for labels such as animals/cat
    settings += [f"benchmark.scenario={scenario}", *["benchmark.repeated_labels=apart"] * apart]
    settings += [f"trainer.precision={draw.choice(['32-true', '32-true', 'bf16-mixed', 'bf16-true'])}"]
    if model in ("bert", "resnet", "mobilevit"):
        settings += [f"model.pooling={draw.choice(['mean', 'native'])}"]
    perdure.run([*settings, "out=run"], CONF)
    assert_scores_as_it_did("run", capsys)
    if method != "serves half":
        assert_has_the_last_weights("run")


def test_a_frozen_bases_statistics_stay_frozen(on_images, tiny, capsys):
    perdure.run([*on_images("mobilevit"), "model.pooling=native", "out=run"])
    weights = checkpoint("run")["weights"]
    base = hf.AutoModel.from_pretrained(tiny("mobilevit")).state_dict()
    means = [name for name in base if name.endswith("running_mean")]
    assert means and all(weights[f"backbone.mobilevit.{name}"].equal(base[name]) for name in means)
    assert_scores_as_it_did("run", capsys)


def test_statistics_that_a_method_lets_move_are_stored(on_images, capsys):
    perdure.run([*on_images("mobilevit"), *meddler("moves statistics"), "out=run"], CONF)
    assert running_statistics(perdure.load("run", trust=True))[0].num_batches_tracked == 8
    assert_has_the_last_weights("run")
    assert "running_mean" in str(json.loads(Path("run/adapters/02-b/perdure.json").read_text())["changed_base"])
    assert "--merged" in perdure_says(capsys, "export", "run", "--trust", "--out", "adapter", status=2)


def test_statistics_that_format_1_left_out_come_from_the_checkpoint(on_images, monkeypatch, warnings, capsys):
    with monkeypatch.context() as release:  # which let them move, and did not look for changes
        release.setattr("perdure.models.network.running_statistics", lambda _: [])
        release.setattr("perdure.checkpointing.weights._checksum", lambda _: 0)
        perdure.run([*on_images("mobilevit"), "out=run"])
    for file in Path("run/adapters").glob("*/perdure.json"):
        file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "changed_base"}))
    assert_has_the_last_weights("run")
    perdure.load("run", after="a")
    assert warnings().count("lacks the BatchNorm statistics") == 1


def test_ranks_score_with_the_statistics_that_are_saved_and_one_pixel_is_a_batch(on_images, capsys):
    settings = [*on_images("resnet"), "adapter=none", "train.batch_size=3", "trainer.accelerator=cpu"]
    Command("run", *settings, "trainer.devices=2", "out=run").expect(0)
    assert_scores_as_it_did("run", capsys)


@pytest.mark.parametrize("habit", HABITS)
def test_what_a_method_does_to_the_base_is_stored_resumed_and_learned_on(habit, capsys):
    settings = [*QUICK, *meddler(habit), "benchmark.scenario=task", "optimizer.lr=3e-2"]
    perdure.run([*settings, "out=whole"], CONF)
    assert_scores_as_it_did("whole", capsys)
    interrupt([*settings, "out=run"], 27, CONF)
    perdure.resume("run", trust=True)
    assert_same_run("run", "whole")
    online = ["method=finetune"] if habit in ("serves half", "freezes A") else []  # which no stream can follow
    perdure.online.OnlineLearner("run", online, trust=True).save("adapted")
    scores = json.loads(perdure_says(capsys, "evaluate", "adapted", "--json", "--trust"))["scores"]
    assert scores == result("whole")["matrix"][-1]
    if habit == "freezes A":  # and B goes on training after `keep`
        assert checkpoint("run")["weights"]["backbone.layers.0.lora_B"].any()
