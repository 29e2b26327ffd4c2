import os
import shutil
import signal
from pathlib import Path
from statistics import fmean

import optuna
import pytest
import yaml

from support import QUICK, Command, result, wait_for


def test_a_killed_search_resumes_and_optimises_validation_over_all_seeds():
    search = [
        "sweep=tpe",
        "tracker=none",
        "hydra.sweeper.trials=6",
        "hydra.sweeper.startup_trials=3",
        "hydra.launcher.devices=2",
    ]
    space = ["adapter.rank=int(interval(2,8))", "schedule=cosine,linear", "seed=0,1"]
    command = Command("run", *QUICK, "train.steps_per_task=60", *search, *space, "out=search")
    wait_for(lambda: len(list(Path("search").glob("0*/result.json"))) >= 4)
    os.kill(command.process.pid, signal.SIGKILL)
    command.wait()
    Command("resume", "search", "hydra.launcher.devices=3").expect(0)
    shutil.move("search", "moved")
    out = Command("resume", "moved").expect(0).out

    study = optuna.load_study(study_name="perdure", storage=f"sqlite:///{Path('moved/study.db').absolute()}")
    trials = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    jobs = {job: yaml.safe_load((job / "config.yaml").read_text()) for job in Path("moved").glob("0*")}
    assert (len(trials), len(jobs)) == (6, 12)
    assert len({trial.params["optimizer.lr"] for trial in trials}) == 6
    for trial in trials:
        own = [j for j, c in jobs.items() if c["optimizer"]["lr"] == pytest.approx(trial.params["optimizer.lr"], 1e-3)]
        assert sorted(jobs[job]["seed"] for job in own) == [0, 1]
        assert {jobs[job]["adapter"]["rank"] for job in own} == {trial.params["adapter.rank"]}
        assert trial.value == fmean(result(job)["validation"]["metrics"]["average"] for job in own)
    assert f"Best validation average, {max(trial.value for trial in trials):.4f}: " in out


def test_a_loss_is_minimised_and_repeated_points_are_not_run_again():
    search = ["hydra/sweeper=tpe", "hydra.sweeper.trials=10", "optimizer.lr=1e-5,5e-2"]
    out = Command("run", "-m", "experiment=lora_demo", *search, "out=search").expect(0).out
    assert "optimizer.lr=0.05" in out.split("Best validation average")[1]
    assert len(list(Path("search").glob("0*"))) == 2
