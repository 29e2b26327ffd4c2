import signal
from pathlib import Path
from statistics import fmean

import pytest

import perdure
from perdure.runs.loop import TaskLoop
from perdure.sweeps.manifest import Manifest, Planned, Recipe
from perdure.sweeps.pausing import has_reached_its_pause, pause_after
from perdure.sweeps.planning.checking import Data, Findings
from perdure.sweeps.search.halving import Halving
from support import IN_THIS_PROCESS, assert_same_run, perdure_says, result

pytestmark = pytest.mark.usefixtures("checks_in_this_process")
TINY = ["benchmark.n_tasks=3", "train.steps_per_task=8", "model.pretrain_steps=0", "model.hidden=[16]"]
HALVING = ["run", "-m", "hydra/sweeper=halving", *TINY, "out=sweep"]


def test_a_stopped_sweep_resumes_and_its_survivor_equals_an_unbroken_run(capsys):
    def stop_in_task_2(loop, context, after_step=TaskLoop.after_step):
        if loop.recorder.record.step == 11:
            signal.raise_signal(signal.SIGTERM)
        after_step(loop, context)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TaskLoop, "after_step", stop_in_task_2)
        grid = ["optimizer.lr=1e-6,3e-2,1e-1", "seed=0,1", IN_THIS_PROCESS]
        assert "perdure resume" in perdure_says(capsys, *HALVING, *grid, status=128 + signal.SIGTERM)
    out = perdure_says(capsys, "resume", "sweep", "--trust")

    folders = sorted(Path("sweep").glob("0*"))
    results = [result(folder) for folder in folders]
    assert [len(own["matrix"]) for own in results] == [1, 1, 2, 2, 3, 3]
    assert [own["status"] for own in results] == ["paused"] * 4 + ["finished"] * 2
    score = fmean(fmean(own["validation"]["matrix"][1][:2]) for own in results[2:4])
    assert f"{score:.4f}  optimizer.lr=0.03" in out.split("After task 2, 1 of 2 settings went on")[1]
    assert_same_run(folders[5], perdure.run([*TINY, "optimizer.lr=1e-1", "seed=1"])["folder"])


def play(validation, higher_is_better=True, dies=None):
    """Halve made-up jobs of five tasks, with a score after each. Returns the sweeper and how far each job came."""
    sweeper, manifest = Halving(keep=[0.5, 0.25]), Manifest(Path("sweep"), Recipe({}, {}, [], None, "."))
    planned = [Planned({"lr": name}, {"lr": name}) for name in validation]
    data = {job.identity: Data(tuple("abcde"), (), frozenset()) for job in planned}
    sweeper.begin(manifest, planned, Findings(0, higher_is_better, frozenset(), data))
    due = manifest.jobs
    while due:
        for job in due:
            name, tasks = job.swept["lr"], pause_after(job.folder) or 5
            if (name, tasks) == dies:
                assert not has_reached_its_pause(job.folder)
                continue
            rows = [[score] * (i + 1) + [-score] * (4 - i) for i, score in enumerate([*validation[name], 0, 0, 0])]
            content = {"matrix": [[-x for x in row] for row in rows[:tasks]], "validation": {"matrix": rows[:tasks]}}
            job.folder.write_result({"format": 1, "status": "finished" if tasks == 5 else "paused", **content})
        due = sweeper.advance({job.name for job in manifest.jobs}, 1)
    return sweeper, [len(job.folder.read_result()["matrix"]) for job in manifest.jobs]


SCORES = {"a": (0.9, 0.5), "b": (0.8, 0.6), "c": (0.8, 0.7), "d": (0.1, 0.9)}


def test_the_better_validation_scores_go_on_and_so_do_ties():
    assert play(SCORES)[1] == [2, 2, 5, 1]


def test_a_lower_loss_goes_on():
    assert play(SCORES, higher_is_better=False)[1] == [1, 5, 2, 2]


def test_a_setting_whose_job_died_gives_way_to_the_next():
    sweeper, tasks = play(SCORES, dies=("c", 2))
    assert tasks == [2, 5, 1, 1] and "failed  lr=c" in sweeper.conclusion()


@pytest.mark.parametrize(("tasks", "cuts"), [(2, [1]), (3, [1, 2]), (5, [1, 2]), (20, [4, 8])])
def test_the_default_cuts_come_after_a_fifth_and_two_fifths_of_the_tasks(tasks, cuts):
    assert list(Halving().schedule(tasks)) == cuts


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("seed=0,1", "needs settings to choose among"),
        ("benchmark.scenario=task,domain", "cannot rank"),
        ("optimizer.lr=1,2 benchmark.n_tasks=1", "needs two tasks"),
        ("optimizer.lr=1,2 hydra.sweeper.after=[1,3]", "there are 3 tasks"),
        ("optimizer.lr=1,2 hydra.sweeper.after=[1]", "for each share"),
        ("optimizer.lr=1,2 hydra.sweeper.keep=[0.1,0.5]", "none larger"),
    ],
)
def test_what_cannot_be_halved_is_refused_before_there_is_a_folder(overrides, message, capsys):
    assert message in perdure_says(capsys, *HALVING, *overrides.split(), status=2)
    assert not Path("sweep").exists()
