"""A new run cannot ask for an earlier release's rules, and a stored one keeps them."""

import json
from pathlib import Path

import pytest
import yaml
from old_rules import run_by_old_rules

import perdure
from perdure.configuration.changing import changed
from perdure.configuration.loader import Loader
from perdure.configuration.settings import new_run
from perdure.storage.folder import RunFolder
from perdure.sweeps import extending, supervisor
from perdure.sweeps.manifest import Manifest
from support import IN_THIS_PROCESS, perdure_says

pytestmark = pytest.mark.usefixtures("checks_in_this_process")
TINY = ["benchmark.n_tasks=1", "train.steps_per_task=1", "model.pretrain_steps=0", "model.hidden=[8]", "growth=none"]


@pytest.mark.parametrize(
    "arguments",
    [
        "run benchmark.rules_version=2",
        "run model=hf model.rules_version=1",
        "plan ++benchmark.rules_version=1",
        "run -cd mine experiment=old",
        "run -cd mine benchmark=old",
        "run -m benchmark.rules_version=3,2",
        "plan -m benchmark.rules_version=1 seed=0,1",
    ],
)
def test_a_new_run_is_refused(arguments, capsys):
    for name, text in {
        "experiment": "# @package _global_\nbenchmark: {rules_version: 1}",
        "benchmark": "defaults: [digits, _self_]\nrules_version: 2",
    }.items():
        Path("mine", name).mkdir(parents=True)
        Path("mine", name, "old.yaml").write_text(text)
    assert "cannot be chosen: a new run has version 3" in perdure_says(capsys, *arguments.split(), "out=o", status=2)
    assert not Path("o").exists()


def test_python_and_per_task_are_refused_too():
    with pytest.raises(perdure.InputError, match="rules_version=1 cannot be chosen"):
        perdure.run(["benchmark.rules_version=1"])
    with pytest.raises(perdure.InputError, match="cannot be set for one task"):
        perdure.run(["+per_task.perm1.benchmark.rules_version=1"])


def test_a_stored_run_passes_its_rules_on_only_with_its_data():
    run_by_old_rules([*TINY, "benchmark.rules_version=2", "out=old"])
    loader, stored = Loader(), RunFolder(Path("old")).read_config()

    def continued(*changes):
        return new_run(loader.compose(["init_from=old", *changes]))["benchmark"]["rules_version"]

    assert continued("benchmark.n_tasks=2") == 2
    assert changed(stored, ["seed=1"], loader)["benchmark"]["rules_version"] == 2
    assert changed(stored, ["benchmark=linear_update"], loader)["benchmark"]["rules_version"] == 3
    with pytest.raises(perdure.InputError, match="cannot be chosen"):
        changed(stored, ["benchmark.rules_version=1"], loader)
    with pytest.raises(perdure.InputError, match="cannot be chosen"):
        continued("benchmark.rules_version=1")
    stored["choices"]["benchmark"] = "files"
    stored["benchmark"] = new_run(loader.compose(["benchmark=files", "benchmark.path=a"]))["benchmark"]
    stored["benchmark"] |= {"rules_version": 2, "scenario": "domain"}
    RunFolder(Path("old")).write_config(stored)
    assert [continued(f"benchmark.path={path}") for path in "ab"] == [2, 3]
    with pytest.raises(perdure.InputError, match="cannot be chosen"):
        continued("benchmark.path=b", "benchmark.rules_version=2")


def as_an_earlier_release_planned_it(sweep):
    for file in Path(sweep).glob("0*/config.yaml"):
        config = yaml.safe_load(file.read_text())
        config["benchmark"]["rules_version"], config["optimizer"]["weight_decay"] = 2, 0.123
        file.write_text(yaml.safe_dump(config))


def rules_and_decays(sweep):
    jobs = [job.settings for job in Manifest.load(Path(sweep)).jobs]
    return [(job["benchmark"]["rules_version"], job["optimizer"]["weight_decay"]) for job in jobs]


def test_a_stored_grid_keeps_its_rules_and_its_defaults(capsys, monkeypatch):
    for module in (supervisor, extending):
        monkeypatch.setattr(module, "watch", lambda *_: None)
    Path("mine").mkdir()
    perdure_says(capsys, "run", "-m", "-cd", "mine", *TINY, "seed=0", "out=grid")
    as_an_earlier_release_planned_it("grid")
    perdure_says(capsys, "extend", "grid", "seed=1")
    assert rules_and_decays("grid") == [(2, 0.123)] * 2
    assert "cannot be chosen" in perdure_says(capsys, "extend", "grid", "benchmark.rules_version=1", status=2)


def test_a_resumed_search_keeps_its_rules_and_its_defaults(capsys):
    search = ["hydra/sweeper=tpe", "hydra.sweeper.trials=1", "optimizer.lr=interval(0.01,0.1)"]
    perdure_says(capsys, "run", "-m", IN_THIS_PROCESS, *TINY, *search, "out=search")
    as_an_earlier_release_planned_it("search")
    recipe = json.loads(Path("search/sweep.json").read_text())
    recipe["sweeper"]["trials"] = 2
    Path("search/sweep.json").write_text(json.dumps(recipe))
    perdure_says(capsys, "resume", "search", "--trust")
    assert rules_and_decays("search") == [(2, 0.123)] * 2
