import errno
import os
import random
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModel

import perdure
from faults import arrange_death
from perdure.storage import files, folder
from support import CONF, GROWING, QUICK, Command, assert_same_run, checkpoint, events, interrupt, result, wait_for

DIGITS = [*QUICK, *GROWING, "method.every=3", "checkpoint.every_n_steps=3"]


@pytest.mark.parametrize("model", ["digits", pytest.param("transformer with dropout", marks=pytest.mark.release)])
def test_twenty_kills_at_random_moments_change_nothing(model, on_text):
    overrides = DIGITS if model == "digits" else [*on_text, "growth=rank", "adapter.dropout=0.1", *DIGITS[len(QUICK) :]]
    # Long enough for every kill to land: each task has two growths and one consolidation.
    overrides = [*overrides, *(["benchmark.n_tasks=5"] if model == "digits" else ["train.steps_per_task=120"])]
    reference = perdure.run([*overrides, "out=reference"])
    draw, reached = random.Random(0), []
    early = ["clock", "growth", "rename", "write", "growth", "clock", "write", "clock", "rename", "consolidation"]
    places = [*early, "scoring", "growth", *draw.choices(["clock", "write", "rename"], k=7), "consolidation"]
    for place in places:
        arguments = ["resume", "run"] if reached else ["run", *overrides, "out=run"]
        count = 1 if not reached else draw.randint(1, 2 if place == "scoring" else 3)
        Command(*arguments, prepare=partial(arrange_death, place, count)).expect(-signal.SIGKILL)
        reached.append(result("run")["steps"]["taken"])
    assert len(places) == 20
    assert len(set(reached)) > 5
    Command("resume", "run").expect(0)
    assert reference["growth"]
    assert_same_run("run", "reference")


@pytest.fixture
def interrupted():
    """A run that was stopped in its second task, with an uninterrupted `reference` beside it."""
    perdure.run([*DIGITS, "out=reference"])
    interrupt([*DIGITS, "out=run"], step=56)
    return Path("run")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_saves_and_a_moved_folder_resumes(name):
    faulty = ["method=faulty", f"method.fault={name}", "method.notes=notes", "method.start=12"]
    stopped = Command("run", "--config-dir", CONF, *DIGITS, *faulty, "out=run").expect(128 + getattr(signal, name))
    assert "saved at step 53" in stopped.err
    assert "Traceback" not in stopped.err
    assert (result("run")["status"], checkpoint("run")["cursor"]["step"]) == ("interrupted", 13)
    shutil.move("run", "moved away")
    assert "add --trust" in Command("resume", "moved away").expect(2).err
    assert "Continuing from step 53" in Command("resume", "moved away", "--trust").expect(0).err
    assert not Path("run").exists()
    assert_same_run("moved away", perdure.run(DIGITS)["folder"])


@pytest.mark.parametrize(
    ("damaged", "remedy"), [(["latest"], "the previous checkpoint"), (["latest", "previous"], "the start of the run")]
)
def test_a_damaged_checkpoint_falls_back_and_says_so(interrupted, damaged, remedy):
    for name in damaged:
        path = interrupted / "checkpoints" / f"{name}.safetensors"
        path.write_bytes(path.read_bytes()[:-20] + b"x" * 20)
    assert (
        f"is damaged (its checksum does not match). Falling back to {remedy}" in Command("resume", "run").expect(0).err
    )
    assert_same_run("run", "reference")


def test_a_full_disk_leaves_the_last_checkpoint_whole(interrupted):
    def full(path, content, write=files._write):
        write(path, content)
        if "latest" in path.name:
            os.truncate(path, path.stat().st_size // 2)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = (interrupted / "checkpoints/latest.safetensors").read_bytes()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(perdure.RunError, match="No space left"):
        patch.setattr(files, "_write", full)
        perdure.resume("run")
    assert (interrupted / "checkpoints/latest.safetensors").read_bytes() == before
    assert not list(interrupted.rglob("*.partial"))
    perdure.resume("run")
    assert_same_run("run", "reference")


def test_resuming_refuses_another_shape_or_other_settings(interrupted):
    with pytest.raises(perdure.InputError, match=r"optimizer\.lr=1 cannot be applied"):
        perdure.resume("run", ["optimizer.lr=1"])
    config = yaml.safe_load((interrupted / "config.yaml").read_text())
    config["model"]["hidden"] = [32, 16]
    (interrupted / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(
        perdure.InputError, match=r"layers.1.bias they have shape \[32\], and the model has shape \[16\]"
    ):
        perdure.resume("run")
    assert result("run")["status"] == "interrupted"


def test_resuming_a_finished_run_changes_nothing():
    outcome = perdure.run([*QUICK, "out=run"])
    assert perdure.resume("run") == outcome


def test_changed_data_or_a_changed_base_is_named_and_moved_ones_are_found(on_text, text_tasks, tiny_bert):
    shutil.copytree(text_tasks, "tasks")
    shutil.copytree(tiny_bert, "bert")
    faulty = ["method=faulty", "method.fault=SIGTERM", "method.notes=notes", "method.task=weather"]
    overrides = [*on_text, *faulty, "benchmark.path=tasks", "model.name=bert"]
    with pytest.raises(perdure.Interrupted):
        perdure.run([*overrides, "out=run"], CONF)
    reference = perdure.run(overrides, CONF)

    path = Path("tasks/animals/test.jsonl")
    path.write_text(path.read_text().replace("purr", "meow", 1))
    with pytest.raises(perdure.InputError, match="data of task 'animals' has changed"):
        perdure.resume("run", trust=True)
    other = AutoModel.from_pretrained("bert")
    torch.nn.init.normal_(other.encoder.layer[1].output.dense.weight)
    other.save_pretrained("bert")
    with pytest.raises(perdure.InputError, match="base model has changed"):
        perdure.resume("run", [f"benchmark.path='{text_tasks}'"], trust=True)
    perdure.resume("run", [f"benchmark.path='{text_tasks}'", f"model.name='{tiny_bert}'"], trust=True)
    assert checkpoint("run")["record"]["test"]["matrix"] == reference["matrix"]
    assert events("run") == events(reference["folder"])


def test_two_processes_cannot_write_one_run(monkeypatch):
    waiting = ["method=faulty", "method.fault=wait", "method.notes=notes", "method.steps=999", "method.start=0"]
    first = Command("run", "--config-dir", CONF, *QUICK, *waiting, "train.steps_per_task=400", "growth=none", "out=run")
    wait_for(Path("notes/waiting-0").exists)
    monkeypatch.setattr(folder, "_LOCK_WAIT_SECONDS", 0.1)
    with pytest.raises(perdure.InputError, match="Another process is writing"):
        perdure.resume("run", trust=True)
    with pytest.raises(perdure.InputError, match="in use"):
        perdure.run([*QUICK, "out=run"])
    Path("notes/go").touch()
    first.expect(0)
    assert len(events("run", "step")) == 800
