import shutil
from pathlib import Path

import pytest

import perdure
from perdure.configuration.loader import Loader
from perdure.configuration.settings import new_run
from perdure.storage.folder import RunFolder
from support import CONF, GROWING, QUICK, assert_close, checkpoint, result


def test_continuing_equals_one_longer_run_and_needs_no_settings_repeated():
    settings = [*QUICK, *GROWING, "seed=5", "method.space=product", "adapter.targets=[layers.0,layers.2]"]
    whole = perdure.run([*settings, "benchmark.n_tasks=4"])
    perdure.run([*settings, "out=two"])
    before = {path: path.read_bytes() for path in Path("two").rglob("*.*")}
    perdure.run(["init_from=two", "benchmark.n_tasks=3", "out=three"])
    assert {path: path.read_bytes() for path in Path("two").rglob("*.*")} == before
    shutil.rmtree("two")
    continued = perdure.run(["init_from=three", "benchmark.n_tasks=4", "out=four"])
    for key in ("weights", "method"):
        assert_close(checkpoint("four")[key], checkpoint(whole["folder"])[key])
    assert continued["matrix"] == [
        [score if j <= max(i, 1) else None for j, score in enumerate(row)] for i, row in enumerate(whole["matrix"])
    ]
    assert continued["metrics"] == whole["metrics"] | {"forward_transfer": None}
    assert (continued["steps"], continued["growth"]) == (whole["steps"], whole["growth"])
    assert len(list(Path("four/adapters").iterdir())) == 4


def test_new_tasks_from_another_folder_and_an_interruption(on_text, text_tasks):
    for task in ("animals", "weather"):
        shutil.copytree(text_tasks / task, Path(f"only {task}") / task)
    faulty = ["method=faulty", "method.fault=SIGTERM", "method.notes=notes", "method.task=weather"]
    perdure.run([*on_text, *faulty, "benchmark.path='only animals'", "out=first"], CONF)
    with pytest.raises(perdure.Interrupted):
        perdure.run(["init_from=first", "benchmark.path='only weather'", "out=second"], CONF)
    with pytest.raises(perdure.InputError, match="has not finished"):
        perdure.run(["init_from=second"], CONF)
    shutil.rmtree("first")
    assert perdure.resume("second", trust=True)["matrix"] == perdure.run([*on_text, *faulty], CONF)["matrix"]
    assert result("second")["tasks"] == ["animals", "weather"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("benchmark.n_tasks=2", "has learned all of these tasks"),
        ("adapter.alpha=1", r"adapter.alpha=8.0, which cannot change"),
        ("benchmark.scenario=task", "benchmark.scenario=domain"),
        ("method.space=factors", "Fisher is for method.space=kronecker"),
        ("init_from=nowhere", "not a run's folder"),
    ],
)
def test_what_cannot_be_continued_is_refused(change, message):
    perdure.run([*QUICK, "train.steps_per_task=2", "out=first"])
    with pytest.raises(perdure.InputError, match=message):
        perdure.run(["init_from=first", "benchmark.n_tasks=3", change, "out=second"])
    assert not Path("second").exists()


def test_the_method_and_growth_may_change():
    perdure.run([*QUICK, *GROWING, "out=first"])
    outcome = perdure.run(["init_from=first", "benchmark.n_tasks=3", "method=finetune", "growth=none"])
    assert (len(outcome["matrix"]), len(outcome["growth"]), outcome["steps"]["taken"]) == (3, 4, 120)


def test_precision_and_checkpoints_are_taken_over_and_placement_is_named():
    settings = [
        *QUICK,
        *GROWING,
        "growth=width",
        "method=lwf",
        "trainer.precision=bf16-true",
        "trainer.accelerator=cpu",
    ]
    settings += ["checkpoint.every_n_steps=50", "train.steps_per_task=22"]
    whole = perdure.run([*settings, "benchmark.n_tasks=3"])
    perdure.run([*settings, "out=two"])
    continued = perdure.run(["init_from=two", "benchmark.n_tasks=3", "out=three"])
    assert_close(checkpoint("three")["weights"], checkpoint(whole["folder"])["weights"])
    assert RunFolder(Path("three")).read_config()["checkpoint"]["every_n_steps"] == 50
    assert ["trainer.accelerator=cpu" in warning for warning in continued["warnings"]] == [True]
    changed = perdure.run(["init_from=two", "benchmark.n_tasks=3", "trainer.precision=32-true"])
    assert changed["environment"]["precision"] == "32-true"


def test_joint_training_continued_is_the_longer_joint_run():
    whole = perdure.run([*QUICK, "method=joint", "benchmark.n_tasks=3"])
    perdure.run([*QUICK, "method=joint", "out=two"])
    continued = perdure.run(["init_from=two", "benchmark.n_tasks=3"])
    assert (continued["steps"], continued["matrix"]) == (whole["steps"], whole["matrix"])


def test_an_earlier_runs_warnings_are_kept_as_its_own():
    perdure.run([*QUICK, "benchmark.n_tasks=1", "method.strength=3", "out=one"])
    (warning,) = perdure.run(["init_from=one", "benchmark.n_tasks=2"])["warnings"]
    assert warning.startswith("In the run that this continues: method.strength has no effect")


def test_an_added_key_and_a_text_like_an_interpolation_are_inherited():
    Path("mine/method").mkdir(parents=True)
    Path("mine/method/bare.yaml").write_text("_target_: perdure.methods.lwf.LearningWithoutForgetting")
    perdure.run([*QUICK, "train.steps_per_task=2", "method=bare", "+method.temperature=5", "out=first"], "mine")
    folder = RunFolder(Path("first"))
    folder.write_config(folder.read_config() | {"data_dir": "/a${b}"})
    settings = new_run(Loader("mine").compose(["init_from=first"]))
    assert (settings["method"]["temperature"], settings["data_dir"]) == (5, "/a${b}")


def test_a_task_whose_rows_are_gone_is_served_and_not_scored(tiny_bert, text_tasks):
    def month(task, name):
        Path("months").mkdir(exist_ok=True)
        shutil.copy(text_tasks / task / "train.jsonl", f"months/{name}.jsonl")

    settings = ["benchmark=files", "benchmark.path=months", f"model.name='{tiny_bert}'", "benchmark.scenario=class"]
    month("animals", "1")
    perdure.run([*settings, "head=lda", "method=frozen", "out=one"])
    month("weather", "2")
    two = perdure.run(["init_from=one", "out=two"])
    assert two["tasks"] == ["all", "2"]
    shutil.copy(text_tasks / "animals/test.jsonl", "months/3.jsonl")
    with pytest.raises(perdure.InputError, match="repeated_labels=shared"):
        perdure.run(["init_from=two"])
    three = perdure.run(["init_from=two", "benchmark.repeated_labels=shared", "out=three"])
    assert [score is not None for score in three["matrix"][-1]] == [True, True, True]
    shutil.rmtree("months")
    shutil.copytree(text_tasks / "weather", "months")
    four = perdure.run(["init_from=three", "out=four"])
    assert four["tasks"] == ["all", "2", "3", "all-2"]
    assert [score is not None for score in four["matrix"][-1]] == [False, False, False, True]
    assert any("served but not scored" in text for text in four["warnings"])
    assert perdure.load("four").labels() == ["bird", "cat", "dog", "rain", "sun"]
