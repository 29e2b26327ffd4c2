"""Each choice of files is merged once, and values are set in copies. The result must be Hydra's own."""

import pytest
from omegaconf import OmegaConf

from perdure import InputError
from perdure.configuration.loader import Loader
from perdure.sweeps import progress, supervisor
from perdure.sweeps.planning import checking
from support import perdure_says


def plan(overrides):
    return supervisor.jobs_of(overrides.split(), None)[0]


@pytest.mark.parametrize(
    "overrides",
    [
        "method=finetune,si method.strength=1,null",
        "tuned.si=${optimizer.lr} method=si optimizer.lr=0.1,0.2 +per_task.perm1.train.epochs=1",
        "tuned.space=product,factors model.hidden=[4,4],[8]",
        "benchmark.seed=7,${seed} seed=3",
        "model.hidden=[4,4],[8] model.hidden.0=1",
        "train={epochs:1},{batch_size:2}",
        "seed=0,1 benchmark.prompt=${hydra:overrides.task.1}",
    ],
)
def test_jobs_have_the_settings_of_a_full_composition(overrides, monkeypatch):
    quick = plan(overrides)
    monkeypatch.setattr(Loader, "_compose_with_cache", Loader._load_configuration_impl)
    assert len(quick) > 1 and quick == plan(overrides)


def test_a_repeated_composition_is_hydras_own_and_keeps_nothing_of_the_last(monkeypatch, tmp_path):
    Loader().compose(["seed=1", "method=si", "hydra.job.name=mine"]).train.epochs = 99
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    lines = ["method=si", "hydra.job.name=mine", "+per_task.a.train.epochs=1"]
    repeated = Loader().compose(lines)
    monkeypatch.setattr(Loader, "_compose_with_cache", Loader._load_configuration_impl)
    assert OmegaConf.to_yaml(repeated) == OmegaConf.to_yaml(Loader().compose(lines))


def test_values_cost_no_composition_and_a_long_wait_shows_progress(monkeypatch, capsys):
    plan("method=si,lwf")
    monkeypatch.setattr(Loader, "_load_configuration_impl", None)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    jobs = plan("method=si,lwf method.strength=1,2,3 seed=0,1")
    assert [job.settings["benchmark"]["seed"] for job in jobs] == [0, 1] * 6
    assert "Planned 11 of 12 jobs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method.strength=1,-1", "Job method.strength=-1: method.strength"),
        ("seed=0,x", "Job seed=x: "),
        ("schedule=one_cycle schedule.peak=0.1 optimizer.lr=0.01,1", "Job optimizer.lr=1: "),
        ("benchmark.scenario=class benchmark.repeated_labels=shared method=icarl head=linear,lda", "Job head=lda: "),
    ],
)
def test_a_bad_value_of_a_later_job_is_found(overrides, message):
    with pytest.raises(InputError, match=message):
        checking.check(plan(overrides))


@pytest.mark.parametrize("command", ["run", "plan"])
def test_hydras_own_key_asks_for_a_sweep_as_its_flag_does(command, capsys):
    said = perdure_says(capsys, command, "hydra.mode=MULTIRUN", "method.strenght=1,2", status=2)
    assert "Did you mean 'method.strength'" in said  # and not that it has several values
