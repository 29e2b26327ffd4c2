"""`method.strength=auto`."""

import math
import random
import signal

import pytest

import perdure
from perdure.callbacks import EWCPlusPlus
from perdure.online import OnlineLearner
from perdure.tasks.sequence import TaskView
from perdure.trials.strength_by_score import SearchByScore
from perdure.trials.strength_search import NO_STRENGTH, StrengthSearch, Trial
from perdure.trials.strength_trials import StrengthTrials
from perdure.trials.trial_fit import TrialFit
from support import GROWING, QUICK, Command, assert_close, assert_same_run, checkpoint, interrupt, perdure_says, result

AUTO = [*QUICK, "method.strength=auto"]


def search(cost, free_penalty=1.0, earlier=(), affordable=99, is_first_task=False, **start):
    """On a made-up task, where a strength costs this share of the fall in the loss's logarithm."""
    found = StrengthSearch(**{"loss_before": 2.0} | start, steps=10, is_first_task=is_first_task)
    while (strength := found.next_strength(earlier, 100.0, affordable)) is not None:
        lost = 0 if strength == NO_STRENGTH else cost(strength)
        found.trials.append(Trial(strength, None if lost is None else 2 * 0.1 ** (1 - lost), free_penalty * strength))
    return found


def costing_a_sixth_at(best):
    return lambda strength: min(1, max(0, 1 / 6 + 0.1 * math.log(strength / best)))


def test_it_finds_the_strength_that_costs_a_sixth_at_any_scale():
    draw = random.Random(0)
    for _ in range(200):
        scale = 10 ** draw.uniform(-6, 6)
        best = scale * 10 ** draw.uniform(-1, 3)
        assert search(costing_a_sixth_at(best), 1 / scale).strength == pytest.approx(best, rel=0.01)


@pytest.mark.parametrize(
    "start", [{"loss_before": 9.0, "chance_loss": 2.0}, {"chance_loss": 5.0}, {"chance_loss": 0.1}]
)
def test_learning_counts_from_chance_only_if_the_model_starts_worse_and_gets_better_than_that(start):
    assert search(costing_a_sixth_at(40), **start).strength == pytest.approx(40, rel=0.01)


def test_a_later_task_starts_from_the_earlier_ones_and_outweighs_them():
    first = search(costing_a_sixth_at(80))
    second = search(costing_a_sixth_at(10), earlier=[first])
    assert second.trials[1].strength == first.strength
    assert second.strength == pytest.approx((80 * 10 * 10) ** (1 / 3), rel=0.01)


def test_it_backs_away_from_a_strength_that_diverges_and_keeps_to_its_budget():
    assert 0.1 < search(lambda strength: None if strength > 1 else 0).strength <= 1
    assert len(search(lambda strength: 0, affordable=3).trials) == 3


@pytest.mark.parametrize(("is_first_task", "strength"), [(True, None), (False, 100)])
def test_a_penalty_that_stays_zero_gets_no_strength_at_first_and_later_the_default(is_first_task, strength):
    found = search(lambda strength: 0, free_penalty=0, is_first_task=is_first_task)
    assert (found.strength, found.estimate, len(found.trials)) == (strength, None, 1)


def search_by_score(score, earlier=(), affordable=99, **settings):
    found = SearchByScore(2.0, steps=10, **settings)
    while (strength := found.next_strength(earlier, 100.0, affordable)) is not None:
        is_free = strength == NO_STRENGTH
        found.trials.append(Trial(strength, 1.0, strength) if is_free else Trial(strength, None, 1.0, score(strength)))
    return found


@pytest.mark.parametrize(("best", "calibrated"), [(31, 20), (400, 20), (0.7, None), (15, None), (400, None)])
@pytest.mark.parametrize("sign", [1, -1])
def test_with_the_earlier_tasks_rows_it_finds_the_best_mean_score(best, sign, calibrated):
    found = search_by_score(
        lambda strength: -sign * math.log(strength / best) ** 2, calibrated=calibrated, higher_is_better=sign > 0
    )
    assert found.trials[0].strength == (calibrated or NO_STRENGTH)
    assert found.estimate == pytest.approx(best, rel=0.02 if len(found.trials) < 7 else 0.5)
    assert found.strength == pytest.approx(((calibrated or found.estimate) * found.estimate**2) ** (1 / 3), rel=0.01)


@pytest.mark.parametrize(("rows", "estimate"), [(0, 18), (1000, 18 / 3**0.5), (10**12, 6)])
def test_a_calibrated_strength_is_lowered_by_one_factor_at_most_and_less_on_few_rows(rows, estimate):
    found = search_by_score(lambda strength: -strength, calibrated=18, scored_rows=rows)
    assert (len(found.trials), found.estimate) == (3, pytest.approx(estimate))


def test_by_score_it_keeps_the_default_on_a_plateau_avoids_divergence_and_saves_up_for_three_trials():
    flat = search_by_score(lambda strength: 0.5, calibrated=20)
    assert (flat.strength, flat.estimate, len(flat.trials)) == (20, None, 3)
    assert search_by_score(lambda strength: None if strength > 1 else strength, calibrated=20).estimate <= 1
    later = search_by_score(math.log, [flat], affordable=2, calibrated=20)
    assert (later.strength, later.trials) == (20, [])


def test_without_the_earlier_tasks_rows_it_starts_from_the_calibrated_strength():
    assert search(costing_a_sixth_at(40), calibrated=320).trials[1].strength == 320


@pytest.mark.parametrize("method", ["ewc_pp", "si", "olora", "ewc_pp+lwf replay.size=20"])
def test_trials_leave_no_trace(method):
    key = "method.lwf.strength" if "+" in method else "method.strength"
    overrides = [*QUICK, *GROWING, *f"method={method}".split(), "adapter.dropout=0.1", "train.keep_optimizer=true"]
    found = perdure.run([*overrides, f"{key}=auto"])
    first, second = found["strengths"]
    assert first is None and second > 0
    assert_same_run(found["folder"], perdure.run([*overrides, f"{key}={second}"])["folder"])


def test_it_protects_the_first_task_and_learns_the_second_within_its_budget(capsys):
    overrides = [*QUICK, "growth=none", "model.hidden=[64]", "model.pretrain_steps=200", "train.steps_per_task=100"]
    overrides += ["optimizer.lr=1e-2", "adapter.rank=16", "adapter.alpha=32"]
    assert "Strength found for each task: -, " in perdure_says(
        capsys, "run", *overrides, "method.strength=auto", "out=a"
    )
    assert min(result("a")["matrix"][-1]) > 0.8 > perdure.run([*overrides, "method=finetune"])["matrix"][-1][0] + 0.2
    assert checkpoint("a")["record"]["strength_searches"]["perm2"]["chance_loss"] == math.log(10)
    assert 50 * sum(map(len, result("a")["strength_trials"])) <= 1.4 * 200


@pytest.mark.parametrize(("may", "judge"), [(True, "all tasks"), (False, "new task")])
def test_trials_see_no_test_row_and_of_earlier_tasks_only_validation_rows(may, judge, monkeypatch):
    seen, batch_of, set_strength = set(), TaskView.batch_of, StrengthTrials.set_strength

    def noting(view, rows, indices):
        seen.update((view.task.name, name) for name, split in view.task.splits.items() if split is rows)
        return batch_of(view, rows, indices)

    def watched(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(TaskView, "batch_of", noting)
            set_strength(*arguments)

    monkeypatch.setattr(StrengthTrials, "set_strength", watched)
    assert perdure.run([*AUTO, f"train.auto_sees_earlier_tasks={may}"])["strength_judged_by"] == [None, judge]
    assert seen == {("perm2", "train"), ("perm2", "validation"), *[("perm1", "validation")] * may}


def test_earlier_tasks_that_have_weights_of_their_own_do_not_judge_a_trial(monkeypatch):
    monkeypatch.setattr(EWCPlusPlus, "weights_for", lambda method, task: method.elastic.anchor)
    assert perdure.run(AUTO)["strength_judged_by"] == [None, "new task"]


def test_it_resumes_within_a_trial_and_within_a_task_and_goes_on_from_a_finished_run(monkeypatch):
    three, steps, after_step = [*AUTO, "benchmark.n_tasks=3"], [], TrialFit.after_step
    whole = perdure.run(three)

    def counting(trials, context):
        steps.append(context.task_step)
        if len(steps) == 13:  # the third of the second trial
            signal.raise_signal(signal.SIGTERM)
        after_step(trials, context)

    monkeypatch.setattr(TrialFit, "after_step", counting)
    with pytest.raises(perdure.Interrupted):
        perdure.run([*three, "out=in_trial"])
    perdure.resume("in_trial")
    assert len(steps) == 3 + 10 * sum(map(len, whole["strength_trials"]))
    interrupt([*three, "out=in_task"], step=30)
    perdure.resume("in_task")
    for folder in ("in_trial", "in_task"):
        assert_same_run(folder, whole["folder"])
        assert result(folder)["strength_trials"] == whole["strength_trials"]
    continued = perdure.run([f"init_from={perdure.run(AUTO)['folder']}", "benchmark.n_tasks=3"])
    assert continued["strengths"] == whole["strengths"]
    other = perdure.run([f"init_from={whole['folder']}", "benchmark.n_tasks=4", "method=lwf", "method.strength=auto"])
    assert other["strength_trials"][3][0]["strength"] == NO_STRENGTH  # the strengths of another method are no guide
    assert OnlineLearner(whole["folder"]).strength == whole["strengths"][-1]
    with pytest.raises(perdure.InputError, match="which a stream lacks"):
        OnlineLearner(whole["folder"], ["method.strength=auto"])


def test_with_checkpoints_by_steps_a_crash_costs_no_finished_trial(monkeypatch):
    def crashing(trials, strength, search, attempt=StrengthTrials._try):
        return 1 / 0 if search.trials else attempt(trials, strength, search)

    monkeypatch.setattr(StrengthTrials, "_try", crashing)
    with pytest.raises(ZeroDivisionError):
        perdure.run([*AUTO, "checkpoint.every_n_steps=5", "out=run"])
    assert len(checkpoint("run")["record"]["strength_searches"]["perm2"]["trials"]) == 1


def test_two_ranks_find_what_one_does():
    overrides = [*AUTO, "method.labels=observed", "growth=none", "optimizer=sgd", "optimizer.lr=0.02"]
    command = Command("run", *overrides, "trainer.accelerator=cpu", "trainer.devices=2", "out=two")
    one = perdure.run(overrides)
    command.expect(0)
    assert result("two")["strengths"] == one["strengths"]
    assert_close(checkpoint("two")["weights"], checkpoint(one["folder"])["weights"], 1e-4)


def test_a_task_that_trials_cannot_learn_is_named():
    found = perdure.run([*AUTO, "optimizer.lr=1e-7"])
    assert found["strengths"][1] == 20 and "found nothing on 'perm2'" in found["warnings"][0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method=replay method.strength=auto", "this method rehearses"),
        ("method=si+lwf method.si.strength=auto method.lwf.strength=auto", "Only one strength"),
        ("method=finetune +method.strength=auto", "no config key 'method.strength'"),
        ("method.strength=auto train.open_ended=true", "needs a task's length"),
    ],
)
def test_what_cannot_be_found_is_refused(overrides, message):
    with pytest.raises(perdure.InputError, match=message):
        perdure.run([*QUICK, *overrides.split()])


def test_outside_a_run_it_is_refused():
    with pytest.raises(perdure.InputError, match="auto is for a run"):
        EWCPlusPlus(strength="auto")
