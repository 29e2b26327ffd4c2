"""Several labels for a row: the ways to write them, their maths, and runs on tables, texts and images."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from sklearn.metrics import f1_score
from torch.distributions import Bernoulli, kl_divergence

import perdure
from made_up import customers
from perdure.building import components
from perdure.building.config import parse
from perdure.configuration.loader import Loader
from perdure.configuration.quoting import quoted
from perdure.configuration.settings import new_run
from perdure.system.errors import InputError
from perdure.tasks.kinds.multilabel import UNKNOWN, MultiLabel
from support import events, perdure_says

SETS = [["billing", "late delivery"], ["billing"], [], ["refund", "billing", "late delivery"]]
LABELS = ["billing", "late delivery", "refund"]
FLAGS = [[1, 1, 0], [1, 0, 0], [0, 0, 0], [1, 1, 1]]
TABLE = ["benchmark.path=rows.csv", "benchmark.label_column=[big,south]", "model.hidden=[32]", "optimizer.lr=3e-2"]
METHODS = ["finetune", "ewc_pp", "ewc", "online_ewc", "si", "lwf", "replay", "der_pp", "agem", "gpm", "frozen"]
METHODS += ["first_task", "joint", "separate"]
ON_LORA = ["olora", "n_lora", "ella", "ewc_lora", "inflora", "sd_lora", "routed", "merge"]


def read(columns, *overrides, ending="csv"):
    rows = pandas.DataFrame({"text": [f"ticket {number}" for number in range(4)], **columns})
    Path("data").mkdir()
    for split in ("train", "validation", "test"):
        path = Path(f"data/{split}.{ending}")
        rows.to_json(path, orient="records", lines=True) if ending == "jsonl" else getattr(rows, f"to_{ending}")(path)
    settings = new_run(Loader().compose(quoted(["benchmark=files", "benchmark.path=data", *overrides])))
    return components.load_tasks(parse(settings))[0]


@pytest.mark.parametrize(
    ("cells", "ending"),
    [
        *((SETS, ending) for ending in ("jsonl", "parquet", "csv")),
        ([np.array(labels) for labels in SETS], "csv"),
        *(([separator.join(labels) for labels in SETS], "csv") for separator in (";", " | ", ", ")),
    ],
)
def test_one_column_of_lists_needs_no_setting(cells, ending):
    task = read({"label": cells}, ending=ending)
    assert (task.labels, task.train.targets.tolist(), task.kind.metric) == (LABELS, FLAGS, "micro_f1")


@pytest.mark.parametrize(("no", "yes"), [(0, 1), (0.0, 1.0), (False, True), ("", "x")])
def test_columns_of_flags(no, yes):
    columns = {label: [yes if row[at] else no for row in FLAGS] for at, label in enumerate(LABELS)}
    task = read(columns, "benchmark.label_column=[billing,late delivery,refund]")
    assert (task.labels, task.train.targets.tolist()) == (LABELS, FLAGS)


@pytest.mark.parametrize(("cell", "message"), [("2", "line 4: 'b' has '2'"), ("", "line 4: 'b' is empty")])
def test_a_flag_that_is_neither_0_nor_1_is_named(cell, message):
    with pytest.raises(InputError, match=message):
        read({"a": [0, 1, 1, 0], "b": ["1", "0", cell, "1"]}, "benchmark.label_column=[a,b]")


def test_the_maths_is_that_of_a_coin_for_each_label():
    torch.manual_seed(0)
    kind, (logits, teacher) = MultiLabel(), torch.randn(2, 4, 5, dtype=torch.float64)
    own, columns = torch.tensor(FLAGS).double(), torch.tensor([4, 0, 2])
    targets = kind.targets_at(own, columns, 5)
    assert targets[0].tolist() == [1, UNKNOWN, 0, UNKNOWN, 1]
    expected = Bernoulli(logits=logits[:, columns]).log_prob(own).sum(1)
    torch.testing.assert_close(kind.log_likelihoods(logits, targets), expected)
    expected = 4 * kl_divergence(Bernoulli(logits=teacher[:, :3] / 2), Bernoulli(logits=logits[:, :3] / 2)).sum(1)
    torch.testing.assert_close(kind.divergence(logits, teacher[:, :3], 2.0), expected)
    drawn = kind.sample(logits[:1].expand(4000, -1), targets[:1].expand(4000, -1)).mean(0)
    torch.testing.assert_close(drawn, logits[0].sigmoid().where(targets[0] >= 0, UNKNOWN), atol=0.03, rtol=0)


def test_the_score_is_the_micro_f1_of_what_predict_lists_and_an_update_adds_a_label(capsys):
    rows, test = customers(200), customers(70, 1)
    pandas.concat([rows.assign(split="train"), test.assign(split="test")]).to_csv("rows.csv", index=False)
    short = ["train.steps_per_task=16", "train.eval_batch_size=16"]
    found = perdure.run(["experiment=classes", *TABLE, *short, "out=run"])
    test.to_csv("test.csv")
    lines = list(map(json.loads, perdure_says(capsys, "predict", "run", "test.csv").splitlines()))
    assert all(line["prediction"] == [name for name, p in line["probabilities"].items() if p > 0.5] for line in lines)
    predicted = [[name in line["prediction"] for name in ("big", "south")] for line in lines]
    assert found["matrix"][0][0] == pytest.approx(f1_score(test[["big", "south"]], predicted, average="micro"))
    assert 0.6 < found["matrix"][0][0] < 1 and found["metric"] == "micro_f1" and "last_accuracy" not in found["metrics"]

    customers(200, 2).assign(basic=lambda new: (new.plan == 1) * 1).to_csv("more.csv")
    more = ["benchmark.label_column=[basic,south]", "train.steps_per_task=60"]
    perdure_says(capsys, "update", "run", "more.csv", "--out", "second", *more)
    predicted = [[name in labels for name in ("big", "basic")] for labels in perdure.load("second").predict(test)]
    assert f1_score(np.c_[test.big, test.plan == 1], predicted, average=None).min() > 0.7


def test_a_new_head_starts_at_how_common_each_label_is():
    Path("data").mkdir()
    for seed, split in enumerate(("test", "validation", "train")):
        (rows := customers(38, seed)).to_csv(f"data/{split}.csv")
    overrides = ["benchmark=files", "benchmark.path=data", *TABLE[1:3], "optimizer.lr=1e-9", "train.steps_per_task=1"]
    head = perdure.load(perdure.run([*overrides, "method=finetune"])["folder"]).network.heads[0]
    assert head.bias.sigmoid().tolist() == pytest.approx([(rows.big.sum() + 1) / 40, (rows.south.sum() + 1) / 40])


@pytest.mark.parametrize("scenario", ["task", "domain"])
@pytest.mark.parametrize("method", [*METHODS, *ON_LORA, "finetune head=cosine", "replay replay.balanced=true"])
@pytest.mark.sampled(25)
def test_a_method_works_with_them(method, scenario):
    customers(160).to_csv("rows.csv")
    overrides = ["benchmark=files", *TABLE, "benchmark.task_column=member", f"benchmark.scenario={scenario}"]
    overrides += [*f"method={method}".split(), "train.steps_per_task=12", "train.batch_size=64"]
    overrides.append("evaluation.predictions=true")
    if method in ON_LORA:
        overrides += ["adapter=lora", "adapter.rank=2", "adapter.targets=[layers.0]"]
    found = perdure.run(overrides)
    first, *_, last = (event["loss"] for event in events(found["folder"], "step")[:12])
    assert last < 0.98 * first and found["steps"]["skipped"] == 0 and all(map(np.isfinite, found["matrix"][1]))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("head=kda", "head=kda chooses one class for a row, and 'all' has several labels"),
        ("head.align=true", "head=linear with head.align=true chooses one class"),
        ("method=icarl", "method=icarl needs one class for a row"),
        ("benchmark.n_tasks=2", "cannot be divided into tasks by class"),
    ],
)
def test_what_needs_one_class_is_refused_by_name(setting, message):
    customers(40).to_csv("rows.csv")
    with pytest.raises(InputError, match=message):
        perdure.run(["experiment=classes", *TABLE, setting])


@pytest.mark.parametrize("model", ["bert", "llama", "vit"])
@pytest.mark.sampled(3)
def test_texts_and_images(model, tiny):
    draw = np.random.default_rng(0)
    flags = draw.integers(0, 2, (80, 2))
    if model == "vit":
        inputs = {"image": [f"{number}.png" for number in range(80)]}
        for name, row in zip(inputs["image"], flags, strict=True):
            Image.fromarray((draw.integers(0, 50, (8, 8, 3)) + np.r_[200 * row, 0]).astype(np.uint8)).save(name)
    else:
        noise = [" ".join(draw.choice(["the", "a", "is"], 4)) for _ in flags]
        inputs = {"text": [f"{words}{' cat' * a}{' rain' * b}" for words, (a, b) in zip(noise, flags, strict=True)]}
    pandas.DataFrame({**inputs, "a": flags[:, 0], "b": flags[:, 1]}).to_csv("rows.csv")
    overrides = ["benchmark=files", "benchmark.path=rows.csv", "benchmark.label_column=[a,b]", "method=finetune"]
    found = perdure.run([*overrides, f"model.name={tiny(model)}", "optimizer.lr=1e-2", "train.steps_per_task=100"])
    assert found["matrix"][0][0] > 0.8
