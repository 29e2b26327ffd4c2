"""What format 3 added to a folder must open, whole, for good.

`python tests/test_stored_format3.py` wrote the folders in stored/format3, which are never written again once that
format is released. Those of RUNS were stopped within a task, and expected.json has what unbroken runs gave.
"""

import contextlib
import csv
import json
import shutil
import signal
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from stored_folders import STORED, TEXTS, close_to, copy_tiny_inputs, flat, outcome, store, unpack, write_made_up_inputs

import perdure
from perdure import cli
from perdure.checkpointing import tensor_tree
from perdure.online import OnlineLearner
from perdure.runs.streaming.scaling import ScalesSoFar
from support import checkpoint, interrupt, perdure_says, result


class StoppedRun(NamedTuple):
    inputs: str  # the settings that say where they are
    settings: str
    step: int | None  # after which it was stopped; None for a stream that takes no steps


TABLES, HISTORY = "benchmark.path=inputs/tables", "benchmark.path=inputs/history.csv"
BERT = "benchmark.path=inputs/tasks model.name=inputs/bert"
LLAMA = "benchmark.path=inputs/stages model.name=inputs/llama"
SHORT = "train.steps_per_task=4 train.batch_size=8 optimizer.lr=0.02"
MLP = f"benchmark=files {SHORT} model.hidden=[8]"
KDA = "head=kda head.width=8 head.nonlinear=true"
ONE_LAYER = "adapter.rank=1 adapter.targets=[v_proj]"
CLASSES = f"benchmark=files {SHORT} benchmark.scenario=class adapter.rank=1"
STAGES = f"benchmark=files {SHORT} train.batch_size=4 {ONE_LAYER} method=replay replay.size=4"
STAGES += " +per_task.rewards.objective=grpo +per_task.rewards.objective.beta=0.1"
STAGES += " +per_task.rewards.benchmark.metric=token_f1"
CURES = "method=l2_init+shrink_perturb+redo+continual_backprop method.redo.every=7 method.redo.threshold=0.5"
CURES += " method.continual_backprop.maturity=2 method.continual_backprop.rate=0.1"
RUNS = {
    # Calibrated EWC++ on a table, while ranks are lent.
    "loan": StoppedRun(
        TABLES,
        f"{MLP} benchmark.scenario=domain adapter=lora adapter.rank=1 growth=rank growth.amount=8"
        " train.steps_per_task=32 optimizer.lr=0.005",
        40,
    ),
    "cures": StoppedRun(TABLES, f"{MLP} adapter=none benchmark.label_column=[big,north] {CURES}", 6),
    # A closed-form head. The first task's training was kept, and that of the second is still to be judged.
    "kda": StoppedRun(
        TABLES,
        f"{MLP} {KDA} benchmark.scenario=class benchmark.validation_fraction=0.4 model.hidden=[2] adapter=none"
        " train.steps_per_task=12 optimizer.lr=0.05 seed=1",
        18,
    ),
    "routed": StoppedRun(BERT, f"{CLASSES} method=routed method.width=8", 6),
    "timeline": StoppedRun(
        HISTORY,
        "experiment=timeline stream.time_column=date stream.delay=5 head.width=8 train.batch_size=8"
        " benchmark.feature_columns=[size,age] evaluation.predictions=true",
        None,
    ),
    "blurry": StoppedRun(
        "benchmark.path=inputs/tables/first.csv",
        "experiment=blurry method=ewc_pp model.hidden=[4] benchmark.feature_columns=[size,age] train.batch_size=8"
        " optimizer.lr=0.02 stream.consolidate_every=24 method.every=1",
        5,
    ),
    "dpo_then_grpo": StoppedRun(LLAMA, f"{STAGES} benchmark.order=[pairs,rewards]", 6),
    "grpo_then_dpo": StoppedRun(LLAMA, f"{STAGES} benchmark.order=[rewards,pairs]", 6),
    "pretraining": StoppedRun(
        "benchmark.path=inputs/corpora model.name=inputs/llama",
        f"experiment=continual_pretraining adapter=lora {ONE_LAYER} model.max_length=16 train.batch_size=8"
        " train.tokens_per_task=512 optimizer.lr=0.02",
        6,
    ),
    # Its blocks are stacked already, and a run that had forgotten that would stack them again.
    "stacked": StoppedRun(
        "benchmark.path=inputs/corpora/first.txt",
        "experiment=moe_growth model.vocabulary=260 model.size=4 model.heads=1 model.blocks=1 model.experts=2"
        " model.expert_size=4 model.context=8 train.steps_per_task=10 train.batch_size=8 train.validate_every=1"
        " train.restore_best=false growth.min_steps_left=1",
        5,
    ),
}
#: Finished updates, by the settings of the run that each began from.
UPDATES = {
    "updated_sums": f"benchmark=files {KDA}",
    "updated_replay": f"{MLP} head=linear method=replay replay.size=12",
}
EDITS = ["labels.rename={bee:insect,ant:insect}", "labels.retire=[cow]"]


def write_inputs():
    copy_tiny_inputs("inputs")
    write_made_up_inputs("inputs")


@pytest.fixture(autouse=True)
def expected(outside_the_checkout):
    write_inputs()
    return unpack("format3")


def table_rows(name):
    with Path("inputs", name).open() as file:
        return list(csv.DictReader(file))


def answers(model, task=None):
    """Two tokens for each text, or each row's class with its probability and whether the row is unfamiliar."""
    rows = TEXTS if model.saved.shape.table is None else table_rows("gate.csv")[:6]
    return flat(list(model.predictions(rows, task, max_new_tokens=2 if model.network.generative else None)))


def outcome_and_answers(folder, inputs):
    """After a resumed run's first task, the answers come from the adapter that was stored."""
    found, online = result(folder), Path(folder, "online_predictions.jsonl")
    first, lines = found["tasks"][0], online.read_text().splitlines()[1:] if online.exists() else []
    backbones = [one for task in found.get("training", {}).values() for one in task["validation"].values()]
    return outcome(folder) | {
        "Brier scores of the backbones": [one["brier"] for one in backbones],
        "calibration of the Fisher": [*found.get("fisher_scales", ()), *found.get("input_overlaps", ())],
        "drift": flat(found.get("drift", [])),
        "trained parameters": [found["parameters"]["trainable"]],
        "stream": flat([found["stream"][key] for key in ("rows", "scores")] if "stream" in found else []),
        "online predictions": [json.loads(line)["prediction"] for line in lines],
        "answers after the first task": answers(perdure.load(folder, first, inputs.split()), first),
    }


def update(*arguments):
    assert cli.main(["update", *arguments, "gate.path=inputs/gate.csv", "gate.max_drop=1"]) == 0


def update_again(name):
    """April's rows still have a name that the stored update has replaced."""
    update(name, "inputs/april.csv", "--out", f"whole/after_{name}")
    model = perdure.load(f"whole/after_{name}")
    return outcome(f"whole/after_{name}") | {"labels": model.labels(), "answers": answers(model)}


def go_on_online(learner, name):
    for row in table_rows(name)[:7]:
        learner.learn(row | {"quality": 1})
    counts = [learner.statistics()[key] for key in ("steps", "consolidations", "scored", "online_accuracy")]
    return {"statistics": counts, "answers": flat(learner.predictions(table_rows("gate.csv")[:4]))}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_ends_as_the_unbroken_one_did(name, expected):
    perdure.resume(name, RUNS[name].inputs.split())
    assert outcome_and_answers(name, RUNS[name].inputs) == close_to(expected[name])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", UPDATES)
def test_an_update_answers_as_it_did_and_is_updated_without_its_files(name, expected):
    shutil.rmtree("inputs/tables")
    Path("inputs/march.csv").unlink()
    assert {"answers": answers(perdure.load(name))} == close_to(expected[name])
    assert update_again(name) == close_to(expected[f"after_{name}"])


def test_a_learner_goes_on_with_its_position_scores_and_buffer(expected):
    assert go_on_online(OnlineLearner("adapted"), "april.csv") == close_to(expected["adapted"])


def test_an_adapter_of_pairs_is_scored_against_its_stored_reference(capsys):
    moved = RUNS["dpo_then_grpo"].inputs.split()
    found = json.loads(perdure_says(capsys, "evaluate", "dpo_then_grpo", *moved, "--after", "pairs", "--json"))
    assert found["scores"][0] == result("dpo_then_grpo")["matrix"][0][0] != 0.5


def test_a_measurement_is_compared(capsys):
    assert len(json.loads(perdure_says(capsys, "compare", "measured", "--json"))["groups"]) == 1
    perdure_says(capsys, "compare", "measured", "--html", "report.html")
    assert "01-pairs" in Path("report.html").read_text()


def test_a_stream_whose_state_has_a_newer_format_is_refused():
    stored = checkpoint("timeline")
    stored["stream"]["format"] += 1
    Path("timeline/checkpoints/latest.safetensors").write_bytes(tensor_tree.to_bytes(stored))
    with pytest.raises(perdure.InputError, match=r"latest\.safetensors has format 2.* Upgrade perdure"):
        perdure.resume("timeline", [HISTORY])


def interrupt_a_stream(overrides, row):
    def stop(self, context, rows, features, after_predicting=ScalesSoFar.after_predicting):
        if row in rows:
            signal.raise_signal(signal.SIGTERM)
        after_predicting(self, context, rows, features)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(perdure.Interrupted):
        patch.setattr(ScalesSoFar, "after_predicting", stop)
        perdure.run(overrides)


def write_stopped_runs():
    expected = {}
    for name, run in RUNS.items():
        settings = [*run.inputs.split(), *run.settings.split()]
        perdure.run([*settings, f"out=whole/{name}"])
        expected[name] = outcome_and_answers(f"whole/{name}", run.inputs)
        if run.step is None:
            interrupt_a_stream([*settings, f"out={name}"], row=64)
        else:
            interrupt([*settings, f"out={name}"], run.step)
        if name not in ("loan", "kda"):  # two runs with all their checkpoints are enough
            for spare in ("best", "previous"):
                Path(name, "checkpoints", f"{spare}.safetensors").unlink(missing_ok=True)

    # Whether a run was stopped in the state that it is here for depends on how its training went.
    assert checkpoint("loan")["loan"] and checkpoint("loan")["method"]["overlaps"]
    assert checkpoint("kda")["training_trials"]["untrained"] and checkpoint("kda")["method"]["scales"][0] > 1
    assert result("stacked")["growth"]
    return expected


def write_folders():
    write_inputs()
    expected = write_stopped_runs()

    for name, settings in UPDATES.items():
        perdure.run([TABLES, *settings.split(), "benchmark.scenario=class", f"out=whole/{name}"])
        update(f"whole/{name}", "inputs/march.csv", "--out", name, *EDITS)
        expected[name] = {"answers": answers(perdure.load(name))}
        expected[f"after_{name}"] = update_again(name)

    perdure.run(
        [TABLES, *MLP.split(), "benchmark.scenario=class", "head=linear", "benchmark.n_tasks=1", "out=whole/start"]
    )
    learner = OnlineLearner("whole/start", ["method=ewc_pp+replay", "replay.size=4", "online.consolidate_every=5"])
    go_on_online(learner, "march.csv")
    learner.save("adapted")
    expected["adapted"] = go_on_online(learner, "april.csv")

    stage = [*LLAMA.split(), "benchmark=files", "benchmark.order=[pairs]"]
    assert cli.main(["measure", "dpo_then_grpo/adapters/01-pairs", "--out", "measured", *stage]) == 0

    # numbers.json is written by test_released_numbers.py.
    with contextlib.suppress(FileNotFoundError):
        shutil.copy(STORED / "format3/numbers.json", Path())
    shutil.rmtree(STORED / "format3", ignore_errors=True)
    store("format3", expected)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
        write_folders()
