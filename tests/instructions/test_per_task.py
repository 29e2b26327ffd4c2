"""Settings that differ for one task."""

import math
from collections import Counter
from pathlib import Path

import pytest
import sacrebleu

import perdure
from chat_models import questions, read_rows, write_task
from perdure import InputError
from support import assert_same_run, events, interrupt, perdure_says, result


def by_task(run, key):
    found = {}
    for event in events(run, "step"):
        found.setdefault(event["task"], []).append(event[key])
    return found


@pytest.mark.parametrize("name", ["two", "20Minuten", "C-STANCE", "a.b c", "größe"])
def test_a_task_has_its_own_length_and_learning_rate(name, on_chats):
    Path("tasks/two").rename(f"tasks/{name}")
    own = [f"+per_task.{name}.train.epochs=2", f"+per_task.{name}.optimizer.lr=1e-3"]
    found = perdure.run([*on_chats, *own, "schedule=constant", "out=run"])
    assert {task: set(rates) for task, rates in by_task("run", "lr").items()} == {"one": {3e-2}, name: {1e-3}}
    steps = Counter(event["task"] for event in events("run", "step"))
    assert steps == {"one": 3, name: 2 * math.ceil(found["rows"][name]["train"] / 4)} and not found["warnings"]


def test_setting_every_task_equals_setting_the_run(on_chats, capsys):
    keys = ["train.steps_per_task=2", "optimizer.lr=1e-2", "benchmark.metric=chrf", "benchmark.prompt={prompt}, so"]
    keys += ["evaluation.max_new_tokens=7", "benchmark.system_prompt=Be brief, please"]
    perdure.run([*on_chats, *keys, "out=whole"])
    interrupt([*on_chats, *(f"+per_task.{task}.{key}" for task in ("one", "two") for key in keys), "out=each"], step=3)
    perdure_says(capsys, "resume", "each")
    assert_same_run("each", "whole")
    assert result("each")["warnings"] == [
        f"{key} has no effect: every task has its own, in per_task." for key in ("optimizer.lr", "train.steps_per_task")
    ]


def test_own_columns_and_metrics_and_a_mean_that_says_what_it_is_of(on_chats, capsys):
    write_task("tasks/two", [{"q": question, "a": f"{answer} and so on"} for question, answer in questions(26, 1)])
    own = ["prompt_column=q", "response_column=a", "metric=chrf"]
    settings = [*on_chats, *(f"+per_task.two.benchmark.{key}" for key in own), "evaluation.predictions=true"]
    found = perdure.run([*settings, "out=run"])
    assert (found["metric"], found["task_metrics"]) == ("mixed", ["exact_match", "chrf"])
    assert "means over different metrics: chrf and exact_match" in found["warnings"][0]
    rows = read_rows("run/predictions/02-two/two.jsonl")
    theirs = sacrebleu.corpus_chrf([row["prediction"] for row in rows], [[row["target"] for row in rows]]).score
    assert found["matrix"][1][1] == pytest.approx(theirs / 100) and theirs > 0
    assert "of exact_match and chrf" in perdure_says(capsys, "evaluate", "run")

    perdure.run([*settings, "benchmark.order=[two]", "out=first"])
    perdure.run(["init_from=first", "benchmark.order=[one]", "evaluation.max_new_tokens=9", "out=continued"])
    assert result("continued")["task_metrics"] == ["chrf", "exact_match"]


def test_joint_training_has_the_steps_of_all_tasks_and_one_learning_rate(on_chats):
    own = ["+per_task.two.train.steps_per_task=5", "+per_task.two.optimizer.lr=1e-3"]
    found = perdure.run([*on_chats, *own, "method=joint", "out=run"])
    assert events("run", "step")[-1]["step"] == 8
    assert found["warnings"] == ["per_task.two.optimizer.lr has no effect: all tasks are trained at once."]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("+per_task.twoo.train.epochs=2", "names 'twoo', which is not a task. Did you mean 'two'"),
        ("+per_task.two.train.batch_size=2", "cannot be set for one task"),
        ("+per_task.two.train.epochs=0", "In per_task.two: train.epochs"),
        ("+per_task.two.benchmark.metric=accuracy_norm", "cannot score task 'two'"),
        ("+per_task.two=3", "per_task needs a task's name and a key"),
        ("per_task.two.train.epochs=2", r"with a \+ before its name"),
    ],
)
def test_a_slip_is_refused_before_training(line, message, on_chats):
    with pytest.raises(InputError, match=message):
        perdure.run([*on_chats, line, "out=run"])
    assert not Path("run").exists()
