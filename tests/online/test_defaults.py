"""What `perdure adapt` does when it is told nothing: the run's own method, and new labels."""

import json
from pathlib import Path

import pytest
import yaml

import perdure
from perdure.online import OnlineLearner
from perdure.online.settings import stream_settings
from perdure.storage.folder import RunFolder
from support import assert_close, checkpoint, perdure_says, result

TINY = ["benchmark.n_tasks=2", "train.steps_per_task=2", "model.pretrain_steps=0", "model.hidden=[8]", "growth=none"]
NEW_TEXTS = [f"{word} bark wet" for word in ("the", "a", "is", "of")]


def write(name, examples):
    Path(name).write_text("".join(json.dumps({"quality": 1} | example) + "\n" for example in examples))


def settings_of(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


@pytest.mark.parametrize(
    "setting", ["method=si method.strength=3", "method=finetune replay.size=12", "method=lwf+der_pp replay.size=9"]
)
def test_the_runs_own_method_and_buffer_go_on(setting, rows, capsys):
    perdure.run([*TINY, *setting.split(), "optimizer.lr=1e-4", "out=run"])
    write("feedback.jsonl", rows(2))
    perdure_says(capsys, "adapt", "run", "feedback.jsonl", "--out", "out")
    before, after = settings_of("run"), settings_of("out")
    assert [after[key] for key in ("method", "replay")] == [before[key] for key in ("method", "replay")]
    assert (after["choices"]["method"], after["optimizer"]["lr"]) == (before["choices"]["method"], 1e-4)
    assert not result("out")["warnings"][len(result("run")["warnings"]) :]


@pytest.mark.parametrize(("method", "remedy"), [("online_ewc", "Add method=ewc_pp"), ("olora", "method=replay")])
def test_a_method_that_cannot_learn_from_a_stream_is_refused_with_a_remedy(method, remedy, rows):
    perdure.run([*TINY, f"method={method}", "out=run"])
    with pytest.raises(perdure.InputError, match=f"method={method} needs .*{remedy}"):
        OnlineLearner("run")
    assert OnlineLearner("run", [remedy.removeprefix("Add ")]).learn(rows(1)[0])


@pytest.mark.parametrize("head", ["head=lda", "head=linear head.align=true"])
def test_the_backbone_under_a_fitted_head_stays_as_it_is(head, rows):
    perdure.run([*TINY, "benchmark.scenario=class", "benchmark.repeated_labels=shared", *head.split(), "out=run"])
    assert checkpoint("run")["method"]["terms"]
    for out, changes in (("plain", []), ("named", ["method=si", "method.strength=2"])):
        learner = OnlineLearner("run", changes)
        for row in rows(3):
            learner.learn(row)
        learner.save(out)
        assert_close(*(perdure.load(name).network.backbone.state_dict() for name in (out, "run")))
    assert "method=si method.strength=2 has no effect" in result("named")["warnings"][-1]


@pytest.mark.parametrize(
    "setting",
    [
        "benchmark.scenario=class head=lda",
        "benchmark.scenario=domain method=der_pp",
        "benchmark.scenario=task",
        "benchmark.scenario=class head=linear method=lwf+replay",
    ],
)
@pytest.mark.sampled(2)
def test_a_learned_task_gains_a_new_label(setting, on_text, text_tasks, capsys):
    perdure.run([*on_text, *setting.split(), "train.steps_per_task=12", "out=run"])
    old = [json.loads(line) for line in (text_tasks / "animals/train.jsonl").read_text().splitlines()[:12]]
    new = [{"text": text, "label": "Fish" if number % 2 else "fish"} for number, text in enumerate(NEW_TEXTS * 3)]
    write("feedback.jsonl", [row | {"task": "animals"} for pair in zip(new, old, strict=True) for row in pair] * 3)
    perdure_says(capsys, "adapt", "run", "feedback.jsonl", "--out", "out", "optimizer.lr=3e-2", "schedule.warmup=0")
    model = perdure.load("out")
    assert sorted(model.labels("animals")) == sorted([*perdure.load("run").labels("animals"), "fish"])
    assert model.predict(NEW_TEXTS, "animals").count("fish") >= 3
    assert "Task 'animals' gains the label 'fish'." in "".join(result("out")["warnings"])
    assert None not in json.loads(perdure_says(capsys, "evaluate", "out", "--json"))["scores"]
    learner = OnlineLearner("out")
    with pytest.raises(perdure.InputError, match="may be a class's number"):
        learner.learn({"text": "purr", "label": 0, "task": "animals", "quality": 1})


def test_a_label_that_cannot_be_learned_is_named_and_its_rows_are_kept(run, rows, capsys):
    write("new.jsonl", rows(2, label="ten"))
    assert (
        "no label 'ten'" in perdure_says(capsys, "adapt", run, "new.jsonl", "--out", "out", status=2).splitlines()[-1]
    )
    assert not Path("out").exists()
    write("mixed.jsonl", rows(2, label="ten") + rows(3))
    assert "no label 'ten'" in perdure_says(capsys, "adapt", run, "mixed.jsonl", "--out", "out", status=2)
    assert result("out")["online"]["examples"] == 3
    assert Path("out/rejected.jsonl").read_text() == Path("new.jsonl").read_text()


def test_another_spelling_of_a_label_is_that_label(run, rows):
    for name, label in (("plain", 1), ("spelled", "1.0")):
        learner = OnlineLearner(run)
        assert learner.learn(rows(1, label=label)[0])
        learner.save(name)
    assert_close(*(perdure.load(name).state_dict() for name in ("plain", "spelled")))


def test_the_objective_stays_unless_another_is_named(run):
    for changes, option in (([], "auto"), (["objective=supervised"], "supervised")):
        assert stream_settings(RunFolder(Path(run)), changes, False, None)["choices"]["objective"] == option
