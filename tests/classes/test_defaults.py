"""The class scenario works at its defaults: the run chooses the head and the logits that it trains on."""

from pathlib import Path

import pytest

import perdure
from perdure.storage.folder import RunFolder
from support import IN_THIS_PROCESS, assert_same_run, interrupt, perdure_says, result

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def on_an_mlp(pictures):
    data = ["benchmark=files", f"benchmark.path={pictures}", "benchmark.scenario=class", "benchmark.n_tasks=5"]
    return [*data, "model=mlp", "model.hidden=[32]", "train.steps_per_task=4"]


def choices(folder):
    stored = RunFolder(Path(folder)).read_config()
    return stored["choices"]["head"], stored["benchmark"]["train_logits"]


def test_the_default_is_level_with_a_frozen_lda_and_far_above_a_trained_head(on_an_mlp):
    plain, frozen, trained = (
        perdure.run([*on_an_mlp, *settings.split()])
        for settings in ("", "method=frozen head=lda", "head=linear benchmark.train_logits=seen")
    )
    accuracy = plain["metrics"]["last_accuracy"]
    assert accuracy >= frozen["metrics"]["last_accuracy"] - 0.05
    assert accuracy >= trained["metrics"]["last_accuracy"] + 0.3
    assert "known to fail" not in str(plain["warnings"]) and "known to fail" in str(trained["warnings"])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("method=replay replay.size=10", ("kda", "seen")),
        ("method=er_ace replay.size=10", ("linear", "seen")),
        ("head=linear", ("linear", "current")),
        ("head=cosine method=finetune", ("cosine", "current")),
        ("head=linear replay.size=10", ("linear", "seen")),
        ("head=linear method=lwf method.softmax=seen", ("linear", "seen")),
        ("head=linear method=joint", ("linear", "seen")),
        ("head.align=true", ("linear", "seen")),
        ("benchmark.train_logits=current", ("linear", "current")),
        ("growth=width", ("linear", "current")),
        ("benchmark.scenario=task", ("linear", "seen")),
    ],
)
def test_the_run_stores_what_it_chose(settings, expected, on_an_mlp):
    run = perdure.run([*on_an_mlp, "benchmark.n_tasks=2", "train.steps_per_task=1", *settings.split()])
    assert choices(run["folder"]) == expected


def test_a_language_model_goes_on_writing_its_labels(on_text, tiny):
    settings = [f"model.name={tiny('llama')}", "benchmark.scenario=class", "train.steps_per_task=1", "method=finetune"]
    run = perdure.run([*on_text, *settings, "benchmark.max_test_rows=3"])
    assert choices(run["folder"]) == ("linear", "seen") and perdure.load(run["folder"]).network.generative


def test_a_run_resumes_with_its_choice_and_a_derived_one_chooses_again(on_an_mlp, capsys):
    settings = [*on_an_mlp, "benchmark.n_tasks=2"]
    perdure.run([*settings, "out=whole"])
    interrupt([*settings, "out=stopped"], step=2)
    perdure.resume("stopped")
    assert_same_run("stopped", "whole")
    perdure_says(capsys, "rerun", "whole", "--out", "icarl", "method=icarl")
    perdure_says(capsys, "rerun", "icarl", "--out", "again", "method=ewc_pp")
    assert [choices(name)[0] for name in ("whole", "icarl", "again")] == ["kda", "linear", "kda"]
    assert result("again")["matrix"] == result("whole")["matrix"]


def test_each_job_of_an_extended_sweep_has_the_head_of_its_method(on_an_mlp, checks_in_this_process, capsys):
    perdure.sweep([*on_an_mlp, "benchmark.n_tasks=2", IN_THIS_PROCESS, "method=er_ace,finetune", "out=sweep"])
    perdure_says(capsys, "extend", "sweep", "method=icarl,ewc_pp", "--trust")
    heads = {job.name.partition("=")[2]: choices(job)[0] for job in Path("sweep").glob("0*")}
    assert heads == {"er_ace": "linear", "finetune": "kda", "icarl": "linear", "ewc_pp": "kda"}


def test_an_experiment_that_reproduces_a_paper_names_that_papers_settings(capsys):
    for name in ("split_mnist", "split_mnist_der"):
        printed = perdure_says(capsys, "run", "--cfg", "job", f"experiment={name}")
        assert all(line in printed for line in ("train_logits: seen", "equal_steps: false"))
