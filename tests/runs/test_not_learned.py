"""A run says when a task was not learned, with the likely cause, and keeps quiet otherwise."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

import perdure
from perdure.metrics.learning import LearningEvidence, ValidationLosses, not_learned
from support import QUICK, interrupt, perdure_says, result

pytestmark = pytest.mark.checks_learning
HEALTHY = LearningEvidence("t", "exact_match", True, 100, 200, 0.6, 0.0, 0.1, None, ValidationLosses(5.0, 1.0, 1.0))
ROUGE = {"metric": "rouge_l", "chance": None, "score_before": 0.2, "score": 0.21}
LOSS = {"metric": "loss", "higher_is_better": False, "chance": None}
OF_A_HEAD = {"metric": "accuracy", "losses": None}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"losses": ValidationLosses(0.7, 0.5, 1.4)},  # too sure of itself, and yet more often right
        {"score_before": None, "losses": ValidationLosses(0.7, 0.5, 1.4)},
        {"score_before": 0.96, "score": 0.95, "losses": ValidationLosses(0.1, 0.1, 0.12)},  # it knew the task
        {"chance": 0.9, "score": 0.93},  # a rare class, of which it finds a third
        {"chance": 1.0, "score": 1.0},  # a task of one class
        {"rows": 4, "chance": 0.5, "score": 0.5},
        ROUGE | {"losses": ValidationLosses(2.0, 1.9, 1.9)},
        LOSS | {"score_before": 3.32, "score": 3.30},
        OF_A_HEAD | {"score_before": 0.8, "score": 0.8, "usual_score": 0.82},  # more of the same data
    ],
)
def test_a_healthy_task_gets_no_warning(changes):
    assert not_learned(replace(HEALTHY, **changes)) is None


@pytest.mark.parametrize(
    ("changes", "symptom", "remedy"),
    [
        ({"score": 0.13}, "is 0.130, and a model that ignores its input can get 0.100", "benchmark.metric=rouge_l"),
        ({"score": 0.03, "strength_key": "method.strength"}, "is 0.030", "too strong: lower method.strength"),
        ({"score": 0.1, "steps": 9}, "is 0.100", "9 steps may be too few"),
        ({"score": 0.0, "losses": ValidationLosses(5.0, 8.0, 9.0)}, "is 0.000", "Lower optimizer.lr"),
        (ROUGE | {"losses": ValidationLosses(2.0, 1.8, 2.6)}, "loss went from 2.000 to 2.600", "overfits"),
        (ROUGE | {"score_before": None, "losses": ValidationLosses(2.0, 1.99, 1.99)}, "2.000 to 1.990", "Check that"),
        (LOSS | {"score_before": 3.0, "score": 3.1}, "went from 3.000 to 3.100", "Check that"),
        (OF_A_HEAD | {"score_before": 0.6, "score": 0.61, "usual_score": 0.95}, "from 0.600 to 0.610", "Check that"),
    ],
)
def test_the_warning_has_the_symptom_and_the_remedy(changes, symptom, remedy):
    warning = not_learned(replace(HEALTHY, **changes))
    assert warning.startswith("Task 't' was not learned: ") and symptom in warning and remedy in warning


def unlearned(found):
    return [text.split("'")[1] for text in found["warnings"] if "was not learned" in text]


def test_a_penalty_that_is_too_strong_is_named_everywhere_also_after_resuming(on_text, tiny, capsys):
    settings = [*on_text[:4], f"model.name={tiny('llama')}", "benchmark.prompt={text} :", "train.steps_per_task=30"]
    assert not perdure.run([*settings, "method=finetune"])["warnings"]
    settings += ["method=si", "method.strength=1e9", "train.validate_every=5"]
    printed = perdure_says(capsys, "run", *settings, "out=run")
    (warning,) = result("run")["warnings"]
    assert unlearned(result("run")) == ["weather"] and "lower method.strength" in warning
    assert warning in printed and "was not learned" in Path("run/report.html").read_text()
    interrupt([*settings, "out=stopped"], step=42)
    assert perdure.resume("stopped")["warnings"] == [warning]


def test_labels_that_do_not_follow_from_the_texts(on_text, text_tasks):
    draw = random.Random(0)
    rows = [json.loads(line) for line in (text_tasks / "animals/train.jsonl").read_text().splitlines()]
    Path("noise.jsonl").write_text("\n".join(json.dumps(row | {"label": draw.choice("aab")}) for row in rows))
    found = perdure.run([*on_text, "benchmark.path=noise.jsonl", "train.steps_per_task=20"])
    assert unlearned(found) == ["all"] and "method.strength" not in found["warnings"][-1]


def test_a_method_that_does_not_train_is_not_blamed(on_text, tiny):
    found = perdure.run([*on_text, f"model.name={tiny('llama')}", "method=frozen", "benchmark.max_test_rows=12"])
    assert found["metrics"]["average"] < 0.3 and not unlearned(found)


@pytest.mark.parametrize("method", ["ewc_pp", "joint", "separate"])
def test_digits_are_learned_unless_the_rate_is_far_too_low(method):
    settings = [*QUICK, "growth=none", "benchmark.scenario=task", f"method={method}", "optimizer.lr=0.02"]
    assert not unlearned(perdure.run(settings))
    assert unlearned(perdure.run([*settings, "optimizer.lr=1e-9", "train.steps_per_task=2"]))
