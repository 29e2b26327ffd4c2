"""Nothing that gets published names its author: no absolute path, and no name of a user or a machine."""

import csv
import json
import shutil
import socket
from pathlib import Path

import pytest

import perdure
from made_up import write_run
from perdure.analysis.anonymity import Anonymiser
from perdure.storage.folder import RunFolder
from support import IN_THIS_PROCESS, perdure_says

TELLTALES = ("Jane Roe", "Jane_Roe", "Jane%20Roe", "jroe1987", "roelab", "roebox", "pytest-")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    place = tmp_path / "roelab/Jane Roe"
    place.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(place))
    monkeypatch.setenv("LOGNAME", "jroe1987")
    monkeypatch.setattr(socket, "gethostname", lambda: "roebox.example.edu")
    return place


def telltales_in(*files):
    texts = {str(file.name): file.name.encode() + file.read_bytes() for file in map(Path, files)}
    return [(name, word) for name, text in texts.items() for word in TELLTALES if word.encode() in text]


def test_no_output_of_a_sweep_names_its_author(home, tiny_bert, text_tasks, checks_in_this_process, capsys):
    models = [shutil.copytree(tiny_bert, home / version / "bert") for version in ("first", "second")]
    data = shutil.copytree(text_tasks, home / "tasks")
    rows = (data / "animals").rename(data / "jroe1987_pets") / "train.jsonl"
    rows.write_text(rows.read_text() + json.dumps({"text": "the the", "label": "rare"}) + "\n")  # which it warns of
    sweep, swept = home / "runs/grid", ",".join(f"'{model}'" for model in models)
    settings = ["benchmark=files", f"benchmark.path='{data}'", f"model.name={swept}", "train.steps_per_task=2"]
    settings += ["+per_task.jroe1987_pets.train.steps_per_task=1", "evaluation.predictions=true", "tracker=tensorboard"]
    perdure.sweep([*settings, IN_THIS_PROCESS, f"out='{sweep}'"])
    failed = RunFolder(shutil.copytree(next(sweep.glob("000*")), home / "other/failed"))
    error = f"OSError: '{home}/cache/x.bin' is gone on roebox, as is /scratch/roelab/y.bin."
    failed.write_result(failed.read_result() | {"status": "failed", "error": error})

    forms = {form: f"out.{form}" for form in ("csv", "latex", "markdown", "html")}
    printed = perdure_says(capsys, "compare", sweep, failed.path, *(f"--{form}={to}" for form, to in forms.items()))
    Path("out.json").write_text(perdure_says(capsys, "compare", sweep, failed.path, "--json"))
    perdure_says(capsys, "plot", sweep, "--kind", "sweep", "--out", "out.svg")
    written = [*Path().glob("out.*"), *home.rglob("report.html"), *home.rglob("events.out.*")]
    assert len(written) == 13 and telltales_in(*written) == []

    with Path("out.csv").open() as file:
        *groups, left_out = csv.DictReader(file)
    assert sorted(group["model.name"] for group in groups) == ["bert", "bert (2)"]
    assert "tasks/anonymous_pets/train.jsonl" in groups[0]["warnings"]
    assert left_out["reason"] == "OSError: 'x.bin' is gone on anonymous, as is y.bin."
    assert f"bert (2) is {models[1]}" in printed
    assert "000_model.name%3Dbert/report.html" in (sweep / "report.html").read_text()
    assert RunFolder(failed.path).read_config()["model"]["name"] == str(models[0])


def test_a_job_of_an_earlier_release_has_a_path_in_its_folders_name(home, capsys):
    name = "000_adapter.init=_roelab_Jane_Roe_start"
    write_run(home / "grid" / name, 0, 0.5).report.write_text("")
    jobs = [{"folder": name, "swept": {"adapter.init": "/roelab/Jane Roe/start"}}]
    (home / "grid/sweep.json").write_text(json.dumps({"format": 1, "jobs": jobs}))
    perdure_says(capsys, "compare", home / "grid", "--html", home / "grid/out.html", "--csv", "out.csv")
    assert telltales_in(home / "grid/out.html", "out.csv") == []


def test_runs_are_named_as_they_were_asked_for(capsys):
    write_run("runs/a/one", 0, 0.5)
    write_run("runs/b/one", 1, 0.5)

    def named(*places):
        return json.loads(perdure_says(capsys, "compare", *places, "--json"))["groups"][0]["runs"]

    assert named("runs") == ["runs/a/one", "runs/b/one"]
    assert named(Path("runs").absolute()) == ["a/one", "b/one"]
    assert named(*(Path("runs", name, "one").absolute() for name in "ab")) == ["one", "one (2)"]


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("/home/bob/models/bert", "bert"),
        ("bob/tuned", "anonymous/tuned"),
        ("See /home/bob/models/bert/config.json.", "See bert/config.json."),
        ("at=/opt/x/y.py:12 (file:///home/bob)", "at=y.py:12 (anonymous)"),
        *((same, same) for same in ("yes/no </s> /no_think", "https://example.org/a/b", "org/model", "1 / 2")),
    ],
)
def test_paths_are_shortened_and_other_slashes_stay(text, public):
    config = {"model": {"name": "/home/bob/models/bert"}, "adapter": {"init": "bob/tuned"}}
    assert Anonymiser([config], (), {}).text(text) == public
