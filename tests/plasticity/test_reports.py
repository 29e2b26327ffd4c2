"""Plasticity and logged numbers in `compare`, `plot` and the pages."""

import csv
import io
import json
from pathlib import Path

import pytest

from made_up import write_run
from perdure.reporting.pages.writing import run_report
from perdure.storage.folder import RunFolder
from support import perdure_says

TASKS = [f"perm{number}" for number in range(20)]


@pytest.fixture
def runs():
    """Plain training loses a point with each task. The two cures lose none, but end with a lower average."""
    for method, fall, resets in (("finetune", 0.01, None), ("redo", 0, 30), ("ewc_pp+redo", 0.0001, 10)):
        for seed in range(2):
            settings = ("experiment=plasticity", f"method={method}")
            folder = write_run(f"runs/{method}-{seed}", seed, 0.2 + fall, *settings, tasks=TASKS)
            curves = {"online_accuracy": [0.8 + seed / 50 - fall * task for task in range(20)]}
            curves |= {"dormant": [fall * task for task in range(20)]}
            curves |= {"effective_rank": [9] * 20, "weight_norm": [3] * 20}
            name = "redo/recycled" if "+" in method else "recycled"
            logged = {name: {"last": resets + seed, "mean": resets / 2}} if resets else {}
            folder.write_result(folder.read_result() | {"plasticity": curves, "logged": logged})
    return "runs"


def ranking(capsys, *arguments):
    found = json.loads(perdure_says(capsys, "compare", "runs", "--json", *arguments))
    return {group["config"]["method"]: group["metrics"] for group in found["groups"]}


def test_the_experiment_is_ranked_by_online_accuracy(runs, capsys):
    found = ranking(capsys)
    assert list(found) == ["redo", "ewc_pp+redo", "finetune"]
    means = [found["finetune"][name]["mean"] for name in ("online_accuracy", "late_online_accuracy", "dormant")]
    assert means == pytest.approx([0.81 - 0.095, 0.81 - 0.17, 0.19])
    assert list(ranking(capsys, "--metric", "average")) == list(ranking(capsys, "--metric", "dormant"))[::-1]
    assert "Late online" in perdure_says(capsys, "compare", runs, "--latex", "-")


def test_what_a_method_logs_is_a_column_and_a_metric(runs, capsys):
    table = perdure_says(capsys, "compare", runs, "--columns", "recycled,recycled:mean", "--markdown", "-")
    rows = [[cell.strip().partition(" ±")[0] for cell in line.split("|")[-3:-1]] for line in table.splitlines()[2:7]]
    assert rows[:1] + rows[2:] == [["recycled", "mean recycled"], ["30.500", "15.000"], ["10.500", "5.000"], ["-", "-"]]
    assert list(ranking(capsys, "--metric", "recycled")) == ["redo", "ewc_pp+redo", "finetune"]
    assert list(ranking(capsys, "--metric", "recycled:min")) == ["ewc_pp+redo", "redo", "finetune"]
    written = perdure_says(capsys, "compare", runs, "--metric", "recycled", "--csv", "-", "--html", "page.html")
    first = next(csv.DictReader(io.StringIO(written)))
    assert [float(first[f"{name}_mean"]) for name in ("logged.recycled", "online_accuracy")] == [30.5, 0.81]
    assert "recycled" in perdure_says(capsys, "compare", runs, "--columns", "recyled", status=2)


def test_a_baseline_that_never_logged_the_metric_is_not_tested(runs, capsys):
    found = json.loads(perdure_says(capsys, "compare", runs, "--metric", "recycled", "--json"))
    assert [group["difference"]["verdict"] for group in found["groups"][:2]] == ["not measured"] * 2


def parts_of(page):
    return json.loads(page.partition('id="content">')[2].partition("</script>")[0])["parts"]


def test_the_pages_begin_with_whether_it_still_learns(runs, capsys):
    charts = [f"plasticity-{name}" for name in ("online-accuracy", "dormant", "effective-rank", "weight-norm")]
    for method, answer in (("finetune", "is losing its ability"), ("redo", "learns late tasks as well")):
        folder = RunFolder(Path(f"runs/{method}-0"))
        parts = parts_of(run_report(folder, folder.read_result()))
        assert answer in parts[0]["html"]
        assert [part["name"] for part in parts if "name" in part][:4] == charts
    parts = parts_of(perdure_says(capsys, "compare", runs, "--html", "-"))
    table = next(part["html"] for part in parts if "<table" in part.get("html", ""))
    assert (table.count(">as well as at first<"), table.count(">less and less<")) == (2, 1)
    figures = [part for part in parts if "name" in part]
    assert [figure["name"] for figure in figures[:4]] == charts
    assert figures[0]["data"][2]["y"] == pytest.approx([0.81 - 0.01 * task for task in range(20)])


def test_the_figure_for_a_paper(runs, capsys):
    perdure_says(capsys, "plot", runs, "--kind", "plasticity", "--out", "figure.svg")
    drawn = Path("figure.svg").read_text()
    assert all(words in drawn for words in ("Online accuracy", "Effective rank", "EWC++ + ReDo", "2 "))
