"""`perdure evaluate RUN FILE`."""

import json
import shutil
from pathlib import Path

import pandas
import pytest
from sklearn import metrics

import perdure
from support import perdure_says, result

FROZEN = ["benchmark=files", "method=frozen", "head=lda", "benchmark.scenario=class"]


def evaluated(capsys, *arguments):
    return json.loads(perdure_says(capsys, "evaluate", *arguments, "--json"))


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_bert, text_tasks):
    """Its files are gone."""
    place = tmp_path_factory.mktemp("evaluate")
    shutil.copytree(text_tasks, place / "tasks")
    perdure.run([*FROZEN, f"benchmark.path={place}/tasks", f"model.name={tiny_bert}", f"out={place}/run"])
    shutil.rmtree(place / "tasks")
    return place / "run"


@pytest.fixture
def rows(text_tasks):
    return pandas.concat(pandas.read_json(path, lines=True) for path in sorted(text_tasks.glob("*/test.jsonl")))


def test_the_scores_are_scikit_learns_of_what_predict_gives_and_unknown_labels_are_wrong(run, rows, capsys, warnings):
    rows.iloc[:5, 1] = "fish"
    rows.assign(label=rows.label.replace({"cat": "Cat"})).to_csv("rows.csv", index=False)
    found, predicted = evaluated(capsys, run, "rows.csv"), perdure.load(run).predict(rows.text)
    labels = sorted(set(rows.label))
    expected = metrics.precision_recall_fscore_support(rows.label, predicted, labels=labels, zero_division=0)
    for name, values in zip(("precision", "accuracy", "f1", "rows"), expected, strict=True):
        assert [found["by_label"][label][name] or 0 for label in labels] == pytest.approx(values)
    assert found["rows"] == 62 and found["accuracy"] == pytest.approx(metrics.accuracy_score(rows.label, predicted))
    assert found["score_on_known_labels"] == pytest.approx(metrics.accuracy_score(rows.label[5:], predicted[5:]))
    assert found["unknown_labels"] == {"fish": 5} and "'fish' (5 rows)" in warnings()
    assert "does not know their label: 5." in perdure_says(capsys, "evaluate", run, "rows.csv")


def test_a_file_may_have_one_row_and_columns_of_its_own(run, rows, capsys):
    rows[:1].rename(columns={"text": "Body, in full"}).to_parquet("one.parquet")
    assert "there is no column 'text'" in perdure_says(capsys, "evaluate", run, "one.parquet", status=2)
    assert evaluated(capsys, run, "one.parquet", "benchmark.text_column=Body, in full")["rows"] == 1


def test_a_file_that_the_model_cannot_be_scored_on_is_refused(run, image_tasks, capsys):
    Path("answers.csv").write_text("prompt,response\npurr,a cat\n")
    for file, cause in (("answers.csv", "has no labels"), (image_tasks / "a", "holds images"), ("no.csv", "not exist")):
        assert cause in perdure_says(capsys, "evaluate", run, file, status=2)


def test_images_score_as_in_the_run_and_of_several_splits_only_the_test_rows_do(image_tasks, capsys, warnings):
    perdure.run(["benchmark=files", f"benchmark.path={image_tasks}", "model=mlp", "train.epochs=1", "out=run"])
    assert "--task" in perdure_says(capsys, "evaluate", "run", image_tasks / "a", status=2)
    for place in ("a/test", "a"):
        found = evaluated(capsys, "run", image_tasks / place, "--task", "a")
        assert (found["rows"], found["score"]) == (20, result("run")["matrix"][-1][0])
    assert "Only the test rows are scored" in warnings()


@pytest.mark.parametrize("metric", [None, "rouge_l", "loss"])
def test_a_model_that_writes_scores_as_in_the_run(metric, tiny, text_tasks, capsys):
    Path("task").mkdir()
    for split in ("train", "test"):
        table = pandas.read_json(text_tasks / "animals" / f"{split}.jsonl", lines=True)
        table.set_axis(["prompt", "response"] if metric else table.columns, axis=1).to_csv(f"task/{split}.csv")
    settings = [f"model.name={tiny('llama')}", "optimizer.lr=2e-2", "train.steps_per_task=15", "method=finetune"]
    perdure.run(
        ["benchmark=files", "benchmark.path=task", f"benchmark.metric={metric or 'null'}", *settings, "out=run"]
    )
    found = evaluated(capsys, "run", "task/test.csv")
    assert found["score"] == pytest.approx(result("run")["matrix"][-1][0]) and found["score"] > 0
    assert ("by_label" in found) == (metric is None)
