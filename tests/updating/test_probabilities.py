"""Calibration over updates, whose earlier rows are gone."""

import json
from pathlib import Path

import numpy as np
import pytest

import perdure
from perdure.heads.calibration import Evidence
from perdure.heads.temperature import lead_of
from support import checkpoint, perdure_says

CENTRES = 2 * np.eye(12)
MLP = "model=mlp model.hidden=[48] method=frozen optimizer.lr=0.02 train.steps_per_task=25 benchmark.scenario=class"


def rows_of(classes, count, seed):
    labels = np.resize(classes, count)
    values = CENTRES[labels] + np.random.default_rng(seed).normal(0, 0.5, (count, 12))
    return [{f"v{at}": value for at, value in enumerate(row)} for row in values.tolist()], labels


def month(classes, count, seed):
    rows = zip(*rows_of(classes, count, seed), strict=True)
    Path("rows.jsonl").write_text("\n".join(json.dumps(x | {"label": f"c{y}"}) for x, y in rows))
    return "rows.jsonl"


@pytest.mark.parametrize("head", ["head=kda head.width=32", "head=linear"])
def test_it_outlasts_months_of_few_rows_and_few_classes(head, capsys):
    perdure.run(f"benchmark=files benchmark.path={month(range(4), 600, 0)} {MLP} {head} out=0".split())
    for number, (classes, count) in enumerate([([3, 4, 5], 400), ([0], 2)], 1):
        perdure_says(capsys, "update", number - 1, month(classes, count, number), "--out", number)
    model, (x, labels) = perdure.load("2"), rows_of(range(6), 1200, 99)
    answers = list(model.predictions(x))
    accuracy = np.mean([row["prediction"] == f"c{label}" for row, label in zip(answers, labels, strict=True)])
    assert 0.7 < accuracy < 0.97
    assert np.mean([row["probability"] for row in answers]) == pytest.approx(accuracy, abs=0.05)
    assert 0.02 < np.mean(["unfamiliar" in row for row in answers]) < 0.11
    assert np.mean(["unfamiliar" in row for row in model.predictions(rows_of(range(6, 12), 300, 98)[0])]) > 0.4
    before, after = (checkpoint(run)["calibration"]["evidence"][""] for run in "12")
    assert before["sums"]["by_class"].shape == after["sums"]["by_class"].shape == (1, 6, 50)

    perdure_says(capsys, "update", "2", "--out", "3", "labels.retire=[c5]", "labels.rename={c1:c0}")
    answers, kept = np.array(list(perdure.load("3").predictions(x))), labels < 5
    right = [row["prediction"] == f"c{label * (label > 1)}" for row, label in zip(answers, labels, strict=True)]
    assert np.mean([row["probability"] for row in answers[kept]]) == pytest.approx(np.mean(right, where=kept), abs=0.05)
    marked = np.array(["unfamiliar" in row for row in answers])
    assert marked[kept].mean() < 0.13 and marked[~kept].mean() > 0.3


def test_the_held_out_rows_reach_the_temperature_and_the_head_that_undoing_all_training_gives(capsys, monkeypatch):
    monkeypatch.setattr("perdure.trials.training_trials.is_clear_gain", lambda gains: True)
    settings = "model=mlp model.hidden=[8] adapter=lora method=finetune head=lda head.keep_training=if_better"
    settings += " optimizer.lr=0.02 train.steps_per_task=25 benchmark.scenario=class benchmark.max_test_rows=16"
    perdure.run(f"benchmark=files benchmark.path={month(range(4), 200, 0)} {settings} out=0".split())
    perdure_says(capsys, "update", "0", month([0, 1], 200, 1), "--out", "1")
    stored = checkpoint("1")
    heads = stored["head_sums"], stored["training_trials"]["sums"]
    assert [head["sums"][""]["by_class"][..., -1].sum() for head in heads] == [144 + 200] * 2

    evidence = Evidence.from_state_dict(stored["calibration"]["evidence"][""])
    classifier = perdure.load("1").classifier()
    lead = lead_of(classifier.logits(evidence.class_means()[0]) * classifier.temperature)
    assert classifier.temperature == pytest.approx(evidence.errors.temperature(lead), rel=1e-4)
