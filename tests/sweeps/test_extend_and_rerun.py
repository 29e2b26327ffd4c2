import json
import shutil
from pathlib import Path

import pytest
import yaml

from perdure.analysis.comparison import compare_folders
from perdure.configuration.changing import changed, leaves
from perdure.configuration.loader import Loader
from perdure.configuration.settings import resolve
from perdure.sweeps import extending, supervisor
from perdure.sweeps.manifest import Manifest
from support import IN_THIS_PROCESS, assert_same_run, perdure_says

pytestmark = pytest.mark.usefixtures("checks_in_this_process")
STORED = Path(__file__).parents[1] / "stored/format1"
TINY = ["benchmark.n_tasks=2", "train.steps_per_task=2", "model.pretrain_steps=0", "model.hidden=[8]"]
CASES = """# @package _global_
optimizer: {lr: 0.01}
hydra:
  sweeper:
    params: {seed: 0}
    cases:
      - {method: si, method.strength: "3,4"}
      - {method: lwf, method.strength: 5}
"""


@pytest.fixture
def no_training(monkeypatch):
    for module in (supervisor, extending):
        monkeypatch.setattr(module, "watch", lambda *_: None)


def jobs(folder):
    return {job.label: job.settings for job in Manifest.load(Path(folder)).jobs}


def group_sizes(folder):
    return [len(group.runs) for section in compare_folders([Path(folder)]).sections for group in section.groups]


def test_a_released_sweep_gets_a_seed_that_pools_and_is_run_again_to_the_bit(capsys):
    shutil.copytree(STORED / "sweep", "moved")
    perdure_says(capsys, "resume", "moved", IN_THIS_PROCESS)
    before = {path: path.read_bytes() for path in Path("moved").glob("0*/result.json")}
    perdure_says(capsys, "extend", "moved", "seed=0,1", "--trust")
    assert {path: path.read_bytes() for path in before} == before
    assert group_sizes("moved") == [2, 2]
    newest = jobs("moved")["method.strength=2 seed=1"]
    assert (newest["benchmark"]["seed"], newest["benchmark"]["rules_version"]) == (1, 1)

    first, _, _, last = sorted(Path("moved").glob("0*"))
    perdure_says(capsys, "rerun", first, "--out", "changed", "seed=1", "method.strength=2")
    assert_same_run("changed", last)
    perdure_says(capsys, "rerun", last, "--out", "same")
    assert_same_run("same", last)


def test_a_released_sweep_finds_its_moved_data_and_refuses_changed_data(capsys, no_training):
    for name in ("encoder_sweep", "inputs"):
        shutil.copytree(STORED / name, name)
    perdure_says(capsys, "extend", "encoder_sweep", "seed=1", "model.name=inputs/bert", "benchmark.path=inputs/tasks")
    found = jobs("encoder_sweep")
    assert len(found) == 4 and {job["model"]["name"] for job in found.values()} == {str(Path("inputs/bert").absolute())}
    assert {job["model"]["rules_version"] for job in found.values()} == {1}
    rows = Path("inputs/tasks/animals/train.csv")
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:-1]))
    assert "The data has changed" in perdure_says(capsys, "extend", "encoder_sweep", "seed=2", status=2)


def test_cases_take_seeds_and_options_unless_their_file_has_changed(capsys, no_training):
    Path("conf/sweep").mkdir(parents=True)
    Path("conf/sweep/mine.yaml").write_text(CASES)
    perdure_says(capsys, "run", "-cd", "conf", "sweep=mine", "method=si", *TINY, "out=sweep")
    shutil.copytree("conf", "elsewhere")
    Path("conf/sweep/mine.yaml").write_text(CASES.replace("0.01", "0.02"))
    assert "optimizer.lr=0.01, and they now give 0.02" in perdure_says(capsys, "extend", "sweep", "seed=1", status=2)
    shutil.rmtree("conf")
    assert "Add --config-dir" in perdure_says(capsys, "extend", "sweep", "seed=1", status=2)
    perdure_says(capsys, "extend", "sweep", "-cd", "elsewhere", "method=lwf,finetune", "seed=1")
    found = [(job["method"], job.get("method.strength"), job["seed"]) for job in map(leaves, jobs("sweep").values())]
    settings = [("si", 3), ("si", 4), ("lwf", 5), ("finetune", None)]
    assert len(found) == 8 and set(found) == {(*setting, seed) for setting in settings for seed in (0, 1)}


def test_bad_input_leaves_a_sweep_as_it_was(capsys, no_training):
    perdure_says(capsys, "run", "-m", *TINY, "seed=0,1", "out=sweep")
    before = Path("sweep/sweep.json").read_text()
    for arguments, message in {
        "extend sweep method.strenght=1": "Did you mean 'method.strength'",
        "extend sweep optimizer.lr=-1": "optimizer.lr=-1",
        "extend sweep out=other": "belongs to the whole sweep",
        "extend sweep hydra.launcher.devices=1": "Say which values to add",
        "extend sweep/000_seed=0 seed=2": "is not a sweep's folder",
        "rerun sweep --out sweep": "is in use",
        "rerun sweep/000_seed=0 --out new seed=1,2": "is one run",
    }.items():
        assert message in perdure_says(capsys, *arguments.split(), status=2)
    config = Path("sweep/000_seed=0/config.yaml")
    config.write_text(config.read_text().replace("perdure.methods.", "elsewhere."))
    for arguments in ("extend sweep seed=2", "rerun sweep --out new", "rerun sweep/000_seed=0 --out new"):
        assert "add --trust" in perdure_says(capsys, *arguments.split(), status=2)
    assert Path("sweep/sweep.json").read_text() == before and not Path("new").exists()
    assert len(list(Path("sweep").glob("0*"))) == 2


def test_a_search_is_run_again_as_the_points_that_it_tried(capsys, no_training):
    perdure_says(capsys, "run", "-m", *TINY, "optimizer.lr=0.1,0.2", "out=search")
    stored = json.loads(Path("search/sweep.json").read_text())
    stored["sweeper"] = {"_target_": "perdure.sweeps.search.tpe.TPE"}
    stored["overrides"] = [*TINY, "optimizer.lr=interval(0,1)"]
    Path("search/sweep.json").write_text(json.dumps(stored))
    assert "Only a grid" in perdure_says(capsys, "extend", "search", "seed=1", status=2)
    perdure_says(capsys, "rerun", "search", "--out", "again", "seed=4")
    perdure_says(capsys, "rerun", "again", "--out", "same")
    assert [leaves(job) for job in jobs("same").values()] == [leaves(job) for job in jobs("again").values()]
    assert [(job["optimizer"]["lr"], job["benchmark"]["seed"]) for job in jobs("again").values()] == [
        (0.1, 4),
        (0.2, 4),
    ]


@pytest.mark.parametrize(
    ("first", "change"),
    [
        ("seed=2 +per_task.perm1.train.epochs=1", "seed=3 method.space=product"),
        ("benchmark.seed=0 method.strength=20.0", "seed=3 method.space=product"),
        ("method.every=5 optimizer.lr=0.5 train.steps_per_task=5", "method=replay optimizer=sgd train.epochs=2"),
    ],
)
def test_a_changed_run_is_the_one_that_its_command_line_would_give(first, change):
    loader = Loader()
    stored = yaml.safe_load(yaml.safe_dump(resolve(loader.compose(first.split()))))
    kept = [line for line in first.split() if not line.startswith(("method.every", "train.steps_per_task"))]
    expected = resolve(loader.compose([*kept, *change.split()]))
    assert leaves(changed(stored, change.split(), loader)) == leaves(expected)


def test_a_job_that_is_run_again_keeps_what_its_sweeps_file_ties_together(capsys, no_training, monkeypatch):
    perdure_says(capsys, "run", "sweep=rank_growth", "tracker=none", "seed=0", "growth=none", "adapter.rank=2", "out=s")
    runs = []
    monkeypatch.setattr("perdure.cli.rerun.train", lambda settings, *_: runs.append(settings))
    perdure_says(capsys, "rerun", "s/000", "--out", "wider", "adapter.rank=16")
    assert [(run["adapter"]["rank"], run["adapter"]["alpha"]) for run in runs] == [(16, 32)]


@pytest.mark.parametrize("change", ["train.eval_batch_size=7", "trainer.strategy=fsdp", "checkpoint.every_n_steps=1"])
def test_seeds_that_are_added_with_a_change_that_resuming_allows_are_pooled(change, capsys):
    perdure_says(capsys, "run", "-m", IN_THIS_PROCESS, *TINY, "seed=0", "out=sweep")
    perdure_says(capsys, "extend", "sweep", "seed=1", change, "--trust")
    assert group_sizes("sweep") == [2]
