"""Folders of format 1 must open, whole, for good. Those in stored/ are never written again."""

import json
from pathlib import Path

import pytest
import yaml
from stored_folders import unpack

import perdure
from perdure.analysis.runs import Run
from perdure.building.config import parse
from perdure.online import OnlineLearner
from perdure.storage.folder import RunFolder
from support import Command, assert_close, checkpoint, perdure_says, result

X = [[(row * pixel % 7) / 7 for pixel in range(64)] for row in range(1, 5)]


@pytest.fixture(autouse=True)
def expected(outside_the_checkout):
    return unpack("format1")


@pytest.mark.parametrize("name", ["finished", "grown", "adapted"])
def test_a_model_predicts_scores_and_exports_as_it_did(name, expected, capsys):
    found = list(perdure.load(name).predictions(X, "perm2"))
    assert found == [row | {"probability": pytest.approx(row["probability"], 1e-4)} for row in expected[name]["rows"]]
    scores = json.loads(perdure_says(capsys, "evaluate", name, "--json"))["scores"]
    assert scores == pytest.approx(expected[name]["scores"], abs=0.021)
    perdure_says(capsys, "export", name, "--merged", "--out", "whole")
    assert "agrees" in perdure_says(capsys, "export", name, "--onnx", "--task", "perm2", "--out", "onnx")


def test_an_interrupted_run_ends_where_the_whole_one_did():
    perdure.resume("interrupted")
    assert_close(checkpoint("interrupted")["weights"], checkpoint("finished")["weights"], 1e-3)
    assert result("interrupted")["steps"] == result("finished")["steps"]


def test_runs_go_on_with_further_tasks_and_online():
    assert (
        perdure.run(["init_from=finished", "benchmark.n_tasks=3"])["matrix"][1][:2] == result("finished")["matrix"][1]
    )
    for name, steps in (("finished", 1), ("adapted", 4)):
        learner = OnlineLearner(name)
        for _ in range(2):
            learner.learn({"x": X[0], "label": 1, "quality": 1})
        assert learner.statistics()["steps"] == steps + 1 and learner.statistics()["penalty"] > 0


def test_an_update_is_refused_with_the_reason(capsys):
    for name, reason in (("finished", "their own labels"), ("adapted", "has learned online")):
        assert reason in perdure_says(capsys, "update", name, "inputs/tasks", "--out", "new", status=2)


def test_adapters_merge_and_runs_compare(capsys):
    assert perdure.merge(sorted(Path("finished/adapters").iterdir()), "fisher", "merged")["ranks"]
    assert len(json.loads(perdure_says(capsys, "compare", "finished", "grown", "--json"))["groups"]) == 2
    perdure_says(capsys, "compare", "finished", "--html", "report.html")
    assert "Each task" in Path("report.html").read_text()


def test_a_sweep_runs_its_jobs():
    Command("resume", "sweep").expect(0)
    assert [result(job)["status"] for job in Path("sweep").glob("0*")] == ["finished"] * 2


MOVED = ["model.name=inputs/bert", "benchmark.path=inputs/tasks"]
OLD_BATCHES = ["train.equal_steps=false", "train.group_by_length=true", "train.pack=false"]
TEXTS = ["wet umbrella", "hot bright shade today", "the drizzle"]


@pytest.mark.parametrize(("name", "model"), [("encoder_olora", "bert"), ("causal_grown", "llama")])
def test_a_transformer_predicts_scores_and_exports_as_it_did(name, model, capsys):
    """Their data has a dev.csv that is the test set, and an eval.csv that they did not read."""
    expected = json.loads(Path("expected_transformers.json").read_text())[name]
    moved = [*MOVED, f"model.name=inputs/{model}"]
    found = perdure.load(name, overrides=moved).predictions(TEXTS, "weather")
    assert list(found) == [pytest.approx(row, abs=1e-4) for row in expected["rows"]]
    scores = json.loads(perdure_says(capsys, "evaluate", name, *moved, "--json"))
    assert scores["scores"] == expected["scores"] == result(name)["matrix"][-1]
    assert scores["validation"]["scores"] == expected["validation"]
    perdure_says(capsys, "export", name, *moved, "--merged", "--out", "whole")
    assert Path("whole/config.json").exists()


def test_an_interrupted_transformer_ends_where_the_whole_one_did():
    perdure.resume("encoder_interrupted", MOVED)
    assert_close(checkpoint("encoder_interrupted")["weights"], checkpoint("encoder_ewc")["weights"], 1e-3)
    for key in ("steps", "rows", "matrix"):
        assert result("encoder_interrupted")[key] == result("encoder_ewc")[key]


def test_a_half_finished_sweep_of_transformers_goes_on():
    finished, waiting = sorted(Path("encoder_sweep").glob("0*"))
    before = result(finished)
    Command("resume", "encoder_sweep", *MOVED).expect(0)
    assert result(finished) == before
    assert (result(waiting)["rows"], result(waiting)["matrix"][0]) == (before["rows"], before["matrix"][0])


def test_a_newer_seed_is_pooled_with_those_of_the_release(capsys):
    config = yaml.safe_load(Path("encoder_olora/config.yaml").read_text())
    settings = ["benchmark=files", *MOVED, "adapter.rank=2", "train.steps_per_task=16", "train.batch_size=8"]
    Path("inputs/tasks/weather/eval.csv").unlink()
    settings += ["train.epochs=3", "model.max_length=256", "model.default_targets=attention"]
    settings += ["model.gradient_checkpointing=false"]
    perdure.run([*settings, "optimizer.lr=2e-2", "method=olora", "seed=1", "out=newer", *OLD_BATCHES])
    config["model"]["name"] = str(Path("inputs/bert").absolute())
    Path("encoder_olora/config.yaml").write_text(yaml.safe_dump(config))
    printed = perdure_says(capsys, "compare", "encoder_olora", "newer", "--columns", "n")
    assert "1  2" in printed and "differ in their rules_version" in printed


@pytest.mark.parametrize("name", ["encoder_ewc", "encoder_olora", "causal_grown"])
def test_no_newer_key_sets_a_released_run_apart_from_a_newer_one(name):
    stored = RunFolder(Path(name)).read_config()
    completed = parse(stored).settings
    assert Run(Path(), stored, {}).setting == Run(Path(), completed, {}).setting


def test_a_rerun_keeps_the_rules_of_the_release_and_gives_its_numbers_again(capsys):
    perdure_says(capsys, "rerun", "encoder_olora", "--out", "again", *MOVED)
    again = result("again")
    assert [again[key] for key in ("rows", "matrix")] == [result("encoder_olora")[key] for key in ("rows", "matrix")]
    assert "tuning on them reads the test data" in "".join(again["warnings"])


def test_the_manifest_of_a_released_adapter_is_exported_as_format_2(capsys):
    before = json.loads(Path("finished/adapters/02-perm2/perdure.json").read_text())
    perdure_says(capsys, "export", "finished", "--out", "adapter")
    assert before["format"] == 1
    assert json.loads(Path("adapter/perdure.json").read_text()) == before | {"format": 3, "changed_base": None}
    assert json.loads(perdure_says(capsys, "evaluate", "finished", "--adapter", "adapter", "--json"))["average"] > 0


@pytest.mark.parametrize("method", ["lwf", "der_pp"])
def test_a_released_stream_goes_on_with_another_method(method):
    learner = OnlineLearner("adapted", [f"method={method}"])
    learner.learn({"x": X[0], "label": 1, "quality": 1})
    learner.save("further")
    assert OnlineLearner("further").statistics()["steps"] == 4
