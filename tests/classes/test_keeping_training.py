"""`head.keep_training=if_better`: a task's training stays only if the head gains by it."""

from itertools import filterfalse, product

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import softmax

import perdure
from perdure.heads.brier import brier_scores, is_clear_gain
from perdure.heads.fitted import is_temporary
from perdure.models.hf.pooled import PooledNetwork
from perdure.trials.training_trials import TrainingTrials
from pretend_gpu import pretend_gpu
from support import Command, assert_close, assert_same_run, checkpoint, interrupt, perdure_says, result

pytestmark = pytest.mark.usefixtures("no_report")
STEPS, ROWS = 20, 60


def tasks_on(folder, *pixels, noise=25):
    """Settings for a narrow MLP on tasks of four classes. Each task's classes differ in two of eighteen values.

    Only the first six are noisy, and the others are zero to the model unless a class changes them.
    ."""
    draw = np.random.default_rng(0)
    for number, first in enumerate(pixels, 1):
        for split, row in product(("train", "validation", "test"), range(ROWS)):
            image = np.concatenate([draw.normal(102, noise, 6), np.full(12, 102)]).clip(50, 200)
            image[first : first + 2] += 45 * (np.array([row % 2, row // 2 % 2]) * 2 - 1)
            (place := folder / f"t{number}/{split}/t{number}c{row % 4}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.astype(np.uint8).reshape(3, 2, 3)).save(place / f"{row}.png")
    data = f"benchmark=files benchmark.path={folder} benchmark.scenario=class evaluation.future_tasks=false"
    model = "model=mlp model.hidden=[8] model.input_mean=0.4 model.input_std=0.1 adapter=none head=kda method=finetune"
    training = f"train.steps_per_task={STEPS} train.batch_size=30 optimizer.lr=0.05 optimizer.weight_decay=6"
    return f"{data} {model} {training}".split()


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """The first task's training pays, and leaves nothing of the values that the later tasks need."""
    return tasks_on(tmp_path_factory.mktemp("tasks"), 0, 6, 8, 10, 12)


def outcomes(found):
    return [(own["outcome"], own["backbone"]) for own in found["training"].values()]


def assert_ends_as_a_frozen_run(folder, settings):
    frozen = perdure.run([*settings, "method=frozen", "out=frozen"])
    assert result(folder)["matrix"][-1] == frozen["matrix"][-1] and "training" not in frozen
    ours, theirs = (perdure.load(run).network.state_dict() for run in (folder, "frozen"))
    for name in filterfalse(is_temporary, theirs):
        assert_close(ours[name], theirs[name], 1e-3 * float(theirs[name].abs().max()))


def test_the_brier_score_is_taken_at_the_best_temperature():
    draw = np.random.default_rng(0)
    right = draw.integers(4, size=60)
    logits = draw.normal(size=(60, 4)) + 2 * np.eye(4)[right]
    best = min(((softmax(logits * scale, 1) - np.eye(4)[right]) ** 2).sum() for scale in np.geomspace(0.1, 10, 99))
    with_unseen_class = torch.tensor(np.hstack([1e4 * logits, np.full((60, 1), -np.inf)]))
    found = brier_scores(list(zip(with_unseen_class.split(40), torch.tensor(right).split(40), strict=True)))
    assert [len(own) for own in found] == [40, 20] and float(torch.cat(found).sum()) == pytest.approx(best, rel=0.02)


def test_a_gain_is_clear_only_beyond_the_noise_of_its_rows():
    mended, spoiled = [2.0], [-2.0]
    assert not is_clear_gain(torch.tensor(mended)) and not is_clear_gain(torch.full((100,), 1e-6))
    assert is_clear_gain(torch.tensor(3 * mended)) and not is_clear_gain(torch.tensor(13 * mended + 10 * spoiled))


def test_training_that_pays_is_the_training_of_a_run_that_keeps_all(settings):
    settings = [*settings, "benchmark.n_tasks=1"]
    found = perdure.run([*settings, "out=judged"])
    perdure.run([*settings, "head.keep_training=always", "out=always"])
    assert outcomes(found) == [("kept", "trained")]
    assert_same_run("judged", "always")
    frozen, scores = perdure.run([*settings, "method=frozen"]), found["training"]["t1"]["validation"]
    assert scores["trained"]["accuracy"] == pytest.approx(found["validation"]["seen"][0])
    assert scores["unchanged"]["accuracy"] == pytest.approx(frozen["validation"]["seen"][0])


def test_training_that_gains_nothing_is_undone_and_is_tried_ever_less_often(settings, capsys):
    settings = [*settings, "method=ewc_pp", "optimizer.lr=1e-9"]
    found = perdure.run([*settings, "out=run"])
    assert [outcome for outcome, _ in outcomes(found)] == ["undone", "resting", "resting", "undone", "resting"]
    assert found["steps"]["taken"] == 2 * STEPS and "is undone" in capsys.readouterr().err
    assert_ends_as_a_frozen_run("run", settings)
    assert "No training was kept in 1 of the 1 runs" in perdure_says(capsys, "compare", "run", "frozen")
    paper = perdure_says(capsys, "compare", "run", "frozen", "--latex", "-")
    assert "EWC++, no training kept &" in paper and "Frozen backbone &" in paper
    assert "training of EWC++ was kept only if" in paper


def test_plasticity_is_measured_on_the_weights_that_stay(settings, monkeypatch):
    monkeypatch.setattr("perdure.trials.training_trials.is_clear_gain", lambda gains: gains.min() >= 0 < gains.max())
    found = perdure.run([*settings, "benchmark.n_tasks=1", "optimizer.lr=1"])
    assert outcomes(found) == [("undone", "untrained")]
    kept = [own.flatten() for name, own in checkpoint(found["folder"])["weights"].items() if "backbone" in name]
    assert found["plasticity"]["weight_norm"] == pytest.approx([float(torch.cat(kept).norm())])


def test_undone_training_leaves_no_moments_and_no_penalty_to_warn_of(settings):
    found = perdure.run([*settings, "method=si", "train.keep_optimizer=true", "optimizer.lr=1e-9"])
    assert [outcome for outcome, _ in outcomes(found)].count("undone") == 2
    assert not [text for text in found["warnings"] if "keep_optimizer" in text or "identically zero" in text]


def test_a_comparison_counts_the_training_of_a_run_that_is_continued(settings, capsys):
    perdure.run([*settings, "head.keep_training=always", "benchmark.n_tasks=1", "out=first"])
    changes = ["benchmark.n_tasks=2", "head.keep_training=if_better", "optimizer.lr=1e-9"]
    assert outcomes(perdure.run(["init_from=first", *changes, "out=run"])) == [("undone", "untrained")]
    assert "No training was kept" not in perdure_says(capsys, "compare", "run")


def test_a_task_that_is_solved_already_is_not_trained(tmp_path):
    found = perdure.run([*tasks_on(tmp_path / "easy", 0, 6, noise=1), "model.hidden=[24]"])
    assert outcomes(found) == [("nothing_to_gain", "untrained")] * 2 and found["steps"]["taken"] == 0


def test_a_backbone_that_stays_as_it_is_sees_each_row_once(on_pictures, monkeypatch):
    encoded, features = [], PooledNetwork.features

    def counted(network, inputs):
        encoded.append(len(inputs.get("pixel_values", ())))
        return features(network, inputs)

    monkeypatch.setattr("perdure.trials.training_trials.is_clear_gain", lambda gains: False)
    monkeypatch.setattr(PooledNetwork, "features", counted)
    found = perdure.run([*on_pictures, "benchmark.n_tasks=3"])
    rows = sum(count for own in found["rows"].values() for count in own.values())
    assert rows <= sum(encoded) <= rows + 2  # and the probes of a run's start


def test_remembered_features_change_nothing(on_pictures, monkeypatch):
    monkeypatch.setattr("perdure.trials.training_trials.is_clear_gain", lambda gains: True)
    settings = [*on_pictures, "seed=5"]  # with which training helps, at the oldest and the pinned libraries
    with pretend_gpu():
        found = perdure.run([*settings, "out=remembering"])
        forgetful = perdure.run([*settings, "train.cache_prefix=false", "out=forgetful"])
    assert_same_run("remembering", "forgetful")
    assert found["training"] == forgetful["training"] and ("kept", "trained") in outcomes(found)


def test_the_untrained_backbone_comes_back_when_later_classes_show_it_to_be_better(settings):
    with pretend_gpu():
        found = perdure.run([*settings, "out=run"])
    assert outcomes(found)[0] == ("kept", "trained") and outcomes(found)[-1] == ("given_up", "untrained")
    assert_ends_as_a_frozen_run("run", settings)


@pytest.mark.parametrize("step", [3, STEPS + 3])
def test_resuming_within_a_trial_is_exact(step, settings):
    settings = [*settings, "benchmark.n_tasks=3", "method=ewc_pp"]
    whole = perdure.run([*settings, "out=whole"])
    interrupt([*settings, "out=parts"], step)
    assert perdure.resume("parts")["training"] == whole["training"]
    assert_same_run("parts", "whole")
    assert_close(checkpoint("parts")["training_trials"], checkpoint("whole")["training_trials"])


def test_init_from_goes_on_with_the_untrained_backbones_head(settings):
    perdure.run([*settings, "benchmark.n_tasks=1", "out=first"])
    perdure.run(["init_from=first", "benchmark.n_tasks=5", "out=second"])
    assert_ends_as_a_frozen_run("second", settings)


def test_two_ranks_choose_as_one_does(settings):
    settings = [*settings, "benchmark.n_tasks=3", "train.eval_batch_size=50"]
    command = Command("run", *settings, "trainer.devices=2", "out=two")
    one = perdure.run([*settings, "out=one"])
    command.expect(0)
    assert outcomes(result("two")) == outcomes(one) and result("two")["head_settings"] == one["head_settings"]
    assert result("two")["seen"] == pytest.approx(one["seen"], abs=0.01)


def test_without_the_earlier_rows_the_backbone_stays_and_can_still_go_back(settings, monkeypatch):
    monkeypatch.setattr(TrainingTrials, "_tasks_with_rows", TrainingTrials._new_tasks)
    found = perdure.run([*settings, "out=run"])
    assert [outcome for outcome, _ in outcomes(found)[:2]] == ["kept", "no_earlier_rows"]
    assert found["steps"]["taken"] == STEPS and found["training"]["t2"]["judged_on"] == ["t2"]
    assert_ends_as_a_frozen_run("run", settings)


def test_a_method_whose_training_cannot_be_undone_keeps_it_and_says_so(settings, capsys):
    found = perdure.run([*settings, "benchmark.n_tasks=2", "adapter=lora", "method=olora", "train.steps_per_task=2"])
    assert "training" not in found and "Every task's training is kept" in capsys.readouterr().err
