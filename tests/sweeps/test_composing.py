"""A sweep composes few configs and replaces values in them. Its jobs must be those of composing each in full."""

from pathlib import Path

import pytest

from perdure import InputError
from perdure.configuration.loader import Loader
from perdure.storage.folder import RunFolder
from perdure.sweeps import progress, supervisor
from perdure.sweeps.manifest import Manifest, Recipe
from perdure.sweeps.planning import checking
from perdure.sweeps.planning.composing import Composer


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
    monkeypatch.setattr(Composer, "_is_replaceable", lambda *_: False)
    assert len(quick) > 1 and quick == plan(overrides)


def test_values_cost_no_composition_and_a_long_wait_shows_progress(monkeypatch, capsys):
    composed = []
    compose = Loader.compose
    monkeypatch.setattr(Loader, "compose", lambda self, lines: composed.append(lines) or compose(self, lines))
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    jobs = plan("method=si,lwf method.strength=1,2,3 seed=0,1")
    assert (len(jobs), len(composed)) == (12, 2)
    assert [job.settings["benchmark"]["seed"] for job in jobs] == [0, 1] * 6
    assert "Planned 11 of 12 jobs" in capsys.readouterr().err

    for job in Manifest(Path("sweep"), Recipe({}, {}, [], None, ".")).add(jobs):
        RunFolder(Path("one")).write_config(job.settings | {"out": str(job.folder.path)})
        assert job.folder.config.read_text() == Path("one/config.yaml").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method.strength=1,-1", "Job method.strength=-1: method.strength"),
        ("seed=0,x", "Job seed=x: "),
        ("schedule=one_cycle schedule.peak=0.1 optimizer.lr=0.01,1", "Job optimizer.lr=1: "),
    ],
)
def test_a_bad_value_of_a_later_job_is_found(overrides, message):
    with pytest.raises(InputError, match=message):
        checking.check(plan(overrides))
