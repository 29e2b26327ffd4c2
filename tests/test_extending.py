"""The code in docs/extending.md, as a reader would copy it."""

import os
import re
import runpy
import shlex
from pathlib import Path

import pytest

import perdure
from perdure.callbacks import EWCPlusPlus
from perdure.training.hardware import quiet_lightning
from support import Command, events, result

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()


@pytest.fixture(autouse=True)
def copied(outside_the_checkout):
    for name, code in re.findall(r"^`([\w/.]+)`\n\n```\w+\n(.*?)```", PAGE, re.M | re.S):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(code)


def test_the_method_from_outside_protects_and_grows(monkeypatch):
    assert len(Path("mine/stay_near.py").read_text().splitlines()) <= 40
    path, _, *arguments = shlex.split(re.search(r"```sh\n(.*)", PAGE)[1])
    monkeypatch.syspath_prepend(os.path.abspath(path.removeprefix("PYTHONPATH=")))  # noqa: PTH100
    short = ["benchmark.n_tasks=2", "train.epochs=12"]
    command = Command(*arguments, *short, "out=own")
    plain = perdure.run([*short, "method=finetune"])
    command.expect(0)
    assert result("own")["metrics"]["forgetting"] < plain["metrics"]["forgetting"] - 0.1
    assert result("own")["growth"][-1]["task"] == "perm2"
    assert events("own", "step")[-1]["penalty"] > 0 < result("own")["cost"]["state_bytes"]


def test_the_callbacks_in_a_readers_own_module(capsys, monkeypatch):
    def run():
        with quiet_lightning():
            names = runpy.run_path("own_trainer.py")
        lines = re.findall(r"grew (\d+) times; accuracy (\S+) (\S+)", capsys.readouterr().out)
        return names, [list(map(float, line)) for line in lines]

    names, (first, second) = run()
    assert names["model"].network[0].rank == 4 + 4 * (first[0] + second[0]) > 4
    assert names["model"].step.verdict.grad_norm > 0
    assert min(second[1:]) > 0.75
    monkeypatch.setattr(EWCPlusPlus, "on_task_end", lambda *_: None)
    assert run()[1][1][1] < second[1] - 0.15
