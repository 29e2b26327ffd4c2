"""What `growth=KIND` does when no other key of growth is given."""

import pytest

import perdure
from support import QUICK, assert_close, checkpoint

# No improvement is ever large enough, so each task has a plateau at step 10.
PLATEAUS = [*QUICK, "train.validate_every=5", "growth.min_delta=1e9", "growth.patience=1", "growth.trial_steps=2"]
ONCE = [*PLATEAUS, "growth=depth", "growth.max_events_per_task=1"]


def new_layer(run):
    """The tensors of the added layer, which alone among those that train are no LoRA factors."""
    return {name: value for name, value in checkpoint(run["folder"])["weights"].items() if "lora_" not in name}


@pytest.mark.parametrize("settings", ["growth=depth", "growth=width method=lwf adapter=none", "growth=rank method=si"])
def test_a_growth_that_gains_too_little_leaves_the_run_as_it_is_without_growth(settings, monkeypatch):
    monkeypatch.setattr("perdure.trials.growth_trials._SURVEY_LEARNS", 2)
    grown = perdure.run([*PLATEAUS, *settings.split(), "growth.min_gain=1e9"])
    plain = perdure.run([*QUICK, *settings.split()[1:], "train.validate_every=5", "growth=none"])
    assert (len(grown["growth"]), len(grown["undone_growth"])) == (0, 2) and not grown["warnings"]
    assert_close(checkpoint(grown["folder"])["weights"], checkpoint(plain["folder"])["weights"])


@pytest.mark.parametrize(
    ("settings", "under_lora"),
    [
        ("method=ewc_pp", False),
        ("method=si+lwf", False),
        ("method=lwf", True),
        ("method=lwf adapter=none", False),
        ("method=lwf growth.train=whole", False),
        ("method=lwf growth.init=clone growth.train=lora", True),
    ],
)
@pytest.mark.usefixtures("every_trial_pays")
def test_a_layer_that_no_fisher_would_hold_trains_through_lora(settings, under_lora):
    run = perdure.run([*ONCE, *settings.split()])
    assert [event["kept"] for event in run["growth"]] == [True, True]
    assert [step["lora"] for step in checkpoint(run["folder"])["structure"]] == [under_lora] * 2


@pytest.mark.usefixtures("every_trial_pays")
def test_a_timetable_needs_no_trial_but_its_layers_are_placed_by_a_survey_and_frozen():
    timed = [*QUICK, "growth=depth", "train.validate_every=5", "growth.every=10", "growth.max_events=1"]
    both = perdure.run(timed)
    first = perdure.run([*timed, "benchmark.n_tasks=1", "growth.place=evidence"])
    (event,) = both["growth"]
    assert "survey" in event and "trial" not in event and new_layer(both)
    assert_close(new_layer(both), new_layer(first))


@pytest.mark.parametrize("setting", ["benchmark.n_tasks=1", "method=joint", "growth.trial=false", "growth=rank"])
def test_where_growth_adds_no_way_to_forget_or_when_told_so_it_grows_at_once(setting):
    run = perdure.run([*ONCE, setting])
    assert run["growth"] and not any({"survey", "trial"} & event.keys() for event in run["growth"])
