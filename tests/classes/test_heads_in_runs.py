"""Closed-form and aligned heads in runs, on ranks, online and in exports."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import perdure
from perdure.online import OnlineLearner
from support import QUICK, Command, assert_close, assert_same_run, checkpoint, events, interrupt, perdure_says, result

pytestmark = pytest.mark.usefixtures("no_report")
CLOSED_FORM = {"ncm": [], "lda": [], "kda": ["head.width=64"], "ranpac": ["head.width=64"]}


def files(pictures, split, classes=range(10)):
    return [path for number in classes for path in sorted((pictures / split / f"c{number}").iterdir())]


def pixels(model, paths):
    return model.network.image_inputs([np.asarray(Image.open(path)) for path in paths])


@torch.no_grad()
def features(run, paths, after=None):
    model = perdure.load(run, after=after)
    return model.network.features(pixels(model, paths)).double().numpy()


@torch.no_grad()
def logits(run, paths):
    """With the classes in the order of their names."""
    model = perdure.load(run)
    return model(**pixels(model, paths))[:, np.argsort(model.labels())]


def lda_of(x, paths):
    lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5)
    return lda.fit(x, [path.parent.name for path in paths])


@pytest.mark.parametrize("head", CLOSED_FORM)
def test_the_same_head_in_one_task_as_in_ten_with_nothing_trained(head, on_pictures, pictures):
    settings, test = [*on_pictures, "method=frozen", f"head={head}", *CLOSED_FORM[head]], files(pictures, "test")
    one = perdure.run([*settings, "benchmark.n_tasks=1", "out=one"])
    ten = perdure.run([*settings, "benchmark.n_tasks=10", "benchmark.class_order=3", "seed=1", "out=ten"])
    assert_close(logits("ten", test), logits("one", test), 1e-4)
    assert ten["metrics"]["last_accuracy"] == pytest.approx(one["metrics"]["average"]) and ten["seen"][-1] > 0.3
    assert ten["steps"]["taken"] == 0 == ten["cost"]["trainable_parameters"] < ten["cost"]["state_bytes"]


def test_two_ranks_give_the_same_head_and_the_same_drift(on_pictures, pictures):
    settings = [
        *on_pictures,
        "head=ranpac",
        "head.width=64",
        "method=finetune",
        "optimizer=sgd",
        "train.eval_batch_size=7",
    ]
    command = Command("run", *settings, "trainer.devices=2", "out=two")
    perdure.run([*settings, "out=one"])
    command.expect(0)
    assert result("two")["environment"]["ranks"] == 2
    assert_close(logits("two", files(pictures, "test")), logits("one", files(pictures, "test")), 1e-3)


def test_a_tasks_sums_are_taken_at_its_end_and_drift_brings_them_nearer_to_the_truth(on_pictures, pictures):
    settings = [*on_pictures, "head=lda", "head.shrinkage=0.5", "method=finetune"]
    perdure.run([*settings, "head.drift=false", "out=stale"])
    perdure.run([*settings, "out=moved"])
    old, new, test = files(pictures, "train", range(5)), files(pictures, "train", range(5, 10)), files(pictures, "test")
    at_their_ends = np.vstack([features("stale", old, after="c0-c1-c2-c3-c4"), features("stale", new)])
    expected = lda_of(at_their_ends, old + new).decision_function(features("stale", test))
    np.testing.assert_allclose(logits("stale", test), expected, atol=2e-2)

    def error(run):
        sums = checkpoint(run)["head_sums"]["sums"][""]["by_class"][0, :5]
        now = [features(run, files(pictures, "train", [number])).mean(0) for number in range(5)]
        return np.linalg.norm((sums[:, :-1] / sums[:, -1:]).numpy() - now)

    assert error("moved") < 0.7 * error("stale")


def test_first_task_trains_once_and_its_head_stays_exact(on_pictures, pictures):
    # With LoRA on the last block alone, the states of the first are remembered too.
    settings = ["method=first_task", "head=lda", "benchmark.n_tasks=3", "adapter.targets=layers.1.*.q_proj"]
    found = perdure.run([*on_pictures, *settings, "head.shrinkage=0.5", "out=run"])
    first, *_, last = (safetensors.torch.load_file(p) for p in sorted(Path("run").glob("adapters/*/adapter_model*")))
    assert_close(last, first)
    assert found["steps"]["taken"] == 4 and all(tensor.any() for tensor in first.values())
    train, test = files(pictures, "train"), files(pictures, "test")
    accuracy = lda_of(features("run", train), train).score(features("run", test), [p.parent.name for p in test])
    assert found["metrics"]["last_accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize(
    "settings",
    [
        ["head=ranpac", "head.width=64", "method.curvature=features", "method.every=2", "benchmark.augment=crop_flip"],
        ["head=cosine", "head.align=true", "method=first_task"],
        ["head=ncm", "method=finetune", "adapter=coda_prompt", "adapter.layers=[1]", "adapter.pool=6"],
    ],
)
def test_resuming_within_a_later_task_is_exact(settings, on_pictures, capsys):
    settings = [*on_pictures, *settings, "benchmark.n_tasks=3"]
    whole = perdure.run([*settings, "out=whole"])
    interrupt([*settings, "out=parts"], step=6)
    perdure_says(capsys, "resume", "parts")
    assert_same_run("parts", "whole")
    assert_close(checkpoint("parts")["head_sums"], checkpoint("whole")["head_sums"])
    assert result("parts")["errors"] == whole["errors"]
    again = json.loads(perdure_says(capsys, "evaluate", "parts", "--json"))
    assert again["scores"] == whole["matrix"][-1] and again["macro_f1"] == whole["metrics"]["macro_f1"]


@pytest.mark.parametrize(
    ("scenario", "method", "head"),
    [
        *(("domain", "separate", "lda"), ("domain", "merge", "lda"), ("domain", "ewc_pp", "ranpac")),
        *(("task", "separate", "ncm"), ("task", "lwf", "ranpac"), ("task", "si", "linear"), ("task", "olora", "lda")),
        *(("class", "joint", "lda"), ("class", "der_pp", "ncm"), ("class", "replay", "cosine")),
    ],
)
@pytest.mark.sampled(2)
def test_any_method_in_any_scenario_scores_as_its_saved_model_does(scenario, method, head, capsys):
    settings = [
        f"benchmark.scenario={scenario}",
        f"method={method}",
        f"head={head}",
        *CLOSED_FORM.get(head, ["head.align=true"]),
    ]
    settings += ["benchmark.repeated_labels=shared"] if scenario == "class" else []
    found = perdure.run([*QUICK, "benchmark.max_train_rows=200", "growth=none", *settings, "out=run"])
    assert json.loads(perdure_says(capsys, "evaluate", "run", "--json"))["scores"] == found["matrix"][-1]
    assert min(found["matrix"][-1]) > 0.25  # chance is 0.1
    if method == "separate":
        assert found["metrics"]["forgetting"] == 0


def test_init_from_goes_on_from_the_sums(on_pictures, pictures):
    settings = [*on_pictures, "method=frozen", "head=lda", "benchmark.classes_per_task=5"]
    perdure.run([*settings, "out=whole"])
    perdure.run([*settings, "benchmark.n_tasks=1", "out=first"])
    perdure.run(["init_from=first", "benchmark.n_tasks=2", "out=second"])
    assert_close(logits("second", files(pictures, "test")), logits("whole", files(pictures, "test")), 1e-2)


def test_joint_training_after_init_from_counts_each_row_once(on_pictures):
    perdure.run([*on_pictures, "head=lda", "benchmark.classes_per_task=4", "out=first"])
    perdure.run(["init_from=first", "method=joint", "benchmark.n_tasks=3", "out=joint"])
    assert checkpoint("joint")["head_sums"]["sums"][""]["by_class"][0, :, -1].tolist() == list(range(8, 18))


@pytest.mark.parametrize("method", ["frozen", "first_task"])
def test_prompts_that_no_longer_train_stay_as_they_are(method, on_pictures):
    perdure.run([*on_pictures, "head=lda", f"method={method}", "adapter=coda_prompt", "adapter.layers=[0]", "out=run"])
    assert_close(*(safetensors.torch.load_file(file) for file in Path("run").glob("adapters/*/backbone.safetensors")))


@pytest.mark.parametrize("head", CLOSED_FORM)
def test_a_stream_of_new_classes_gives_the_head_of_one_run(head, on_pictures, pictures):
    settings = [
        *on_pictures,
        "method=frozen",
        f"head={head}",
        *CLOSED_FORM[head],
        *["head.ridge=9"] * (head == "ranpac"),
    ]
    perdure.run([*settings, "out=whole"])
    perdure.run([*settings, "benchmark.classes_per_task=8", "benchmark.n_tasks=1", "out=0"])
    for part, number in enumerate((8, 9)):
        learner = OnlineLearner(str(part))
        for path in files(pictures, "train", [number]):
            learner.learn({"image": path, "label": path.parent.name, "task": "later", "quality": 1})
        learner.save(str(part + 1))
    test = files(pictures, "test")
    assert_close(logits("2", test), logits("whole", test), 1e-2)
    assert learner.predict(test) == perdure.load("whole").predict(test)


def test_an_export_has_an_ordinary_classifier(on_pictures, pictures, capsys):
    found = perdure.run([*on_pictures, "head=kda", "head.keep_training=always", "model.pooling=native", "out=run"])
    perdure_says(capsys, "export", "run", "--merged", "--out", "merged")
    model, test = transformers.AutoModelForImageClassification.from_pretrained("merged"), files(pictures, "test")
    ours = perdure.load("run")
    assert_close(model(**pixels(ours, test)).logits.detach() * ours.classifier().temperature, logits("run", test), 1e-2)
    assert safetensors.torch.load_file("merged/heads.safetensors").keys() == {
        "0.weight",
        "0.bias",
        "1.weight",
        "1.bias",
    }
    assert found["steps"]["taken"] == len(events("run", "step")) == 8


@pytest.mark.parametrize("head", ["ranpac", "kda", "cosine"])
def test_an_exported_head_that_is_not_linear_is_as_the_manual_says(head, on_pictures, pictures, capsys):
    found = perdure.run([*on_pictures, f"head={head}", *CLOSED_FORM.get(head, []), "out=run"])
    perdure_says(capsys, "export", "run", "--out", "export")
    heads, test = safetensors.torch.load_file("export/heads.safetensors"), files(pictures, "test")
    x = torch.tensor(features("run", test)).float()
    wide = (x @ heads["projection"]).relu() if head == "ranpac" else x / x.norm(dim=1, keepdim=True)
    bias = torch.cat([heads["0.bias"], heads["1.bias"]]) if head == "kda" else 0
    wide = (
        torch.cat([wide, x.square().mean(1, keepdim=True).sqrt().log(), (wide @ heads["projection"]).abs()], dim=1)
        if head == "kda"
        else wide
    )
    assert_close(wide @ torch.cat([heads["0.weight"], heads["1.weight"]]).T + bias, logits("run", test), 1e-2)
    again = json.loads(perdure_says(capsys, "evaluate", "run", "--adapter", "export", "--json"))
    assert again["scores"] == found["matrix"][-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["head=lda", "head.align=true"], "Use it with head=linear or head=cosine"),
        (["experiment=lora_demo", "model.hidden=[4]", "head=lda"], "head=lda needs classes"),
        (["head=lda", "growth=width"], "growth=width"),
        (["head=lda", "head.shrinkage=0"], "head.shrinkage"),
        (["adapter=l2p", "method=finetune", "growth=none"], "Prompts need a transformer"),
        (["benchmark.augment=flip"], "is for images"),
    ],
)
def test_what_cannot_work_is_refused_before_training(settings, message):
    with pytest.raises(perdure.InputError, match=message):
        perdure.run([*settings, "out=run"])
    assert not Path("run").exists()
