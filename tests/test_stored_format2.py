"""What format 2 added to a folder must open, whole, for good.

stored/format2 was written by running this file in an empty folder, and is never written again. The folders of RUNS
were stopped in their second task, and expected.json has what unbroken runs gave.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from stored_folders import TEXTS, close_to, copy_tiny_inputs, flat, outcome, store, unpack

import perdure
from perdure.online import OnlineLearner
from support import IN_THIS_PROCESS, interrupt, losses, perdure_says, result

X = torch.tensor([[(row * (column + 1) * 5 % 23) / 23 - 0.5 for column in range(4)] for row in range(1, 23)])
BERT = ["benchmark.path=inputs/tasks", "model.name=inputs/bert"]
LLAMA = ["benchmark.path=inputs/instructions", "model.name=inputs/llama", "probes.path=inputs/probes"]
SHORT = "train.steps_per_task=6 train.batch_size=8 optimizer.lr=0.02"
TEXT = f"benchmark=files {SHORT}"
CLASSES = f"{TEXT} benchmark.scenario=class"
#: For each run, where its inputs are, and its other settings.
RUNS = {
    "fitted_head": (BERT, f"{CLASSES} adapter.rank=2 head=ranpac head.width=12 method=ewc method.curvature=features"),
    "prompts": (BERT, f"{CLASSES} adapter=l2p method=finetune benchmark.train_logits=current"),
    "instructions": (
        LLAMA,
        f"{TEXT} adapter.rank=2 train.pack=true method=replay replay.size=8 evaluation.predictions=true"
        " +per_task.weather.benchmark.metric=token_f1",
    ),
}


def copy_inputs():
    copy_tiny_inputs("inputs")
    for file in shutil.copytree("inputs/tasks", Path("inputs/instructions")).glob("*/*.csv"):
        file.write_text(file.read_text().replace("text,label", "prompt,response"))
    Path("inputs/probes/prose").mkdir(parents=True)
    Path("inputs/probes/prose/test.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))


@pytest.fixture(autouse=True)
def expected(outside_the_checkout):
    copy_inputs()
    return unpack("format2")


def outcome_and_answers(folder, overrides):
    model = perdure.load(folder, "animals", overrides)
    return outcome(folder) | {"answers after the first task": flat(list(model.predictions(TEXTS, "animals")))}


def own_predictions():
    return [row["probability"] for row in perdure.load("own", trust=True).predictions(X[:4].tolist(), "second")]


def go_on_online(learner):
    for text in TEXTS:
        learner.learn({"text": text, "label": "cat", "quality": 1})
    return [row["probability"] for row in learner.predictions(TEXTS)]


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_ends_as_the_unbroken_one_did(name, expected):
    perdure.resume(name, RUNS[name][0])
    assert outcome_and_answers(name, RUNS[name][0]) == close_to(expected[name])


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_updated_without_its_files(name, capsys):
    perdure.resume(name, RUNS[name][0])
    shutil.rmtree("inputs/tasks")
    shutil.rmtree("inputs/instructions")
    columns = "prompt,response" if name == "instructions" else "text,label"
    Path("month.csv").write_text(f"{columns}\nthe leash,cat\nhot bright today,heat\n")
    perdure_says(capsys, "update", name, "month.csv", "--out", "new")
    model = perdure.load("new")
    assert len(model.predict(TEXTS)) == 3
    assert name == "instructions" or model.labels() == [*perdure.load(name).labels(), "heat"]


def test_a_module_and_its_rows_are_read_from_their_run(expected, capsys):
    assert own_predictions() == pytest.approx(expected["own"], abs=1e-4)
    assert (
        json.loads(perdure_says(capsys, "evaluate", "own", "--trust", "--json"))["scores"]
        == result("own")["matrix"][-1]
    )


def test_a_stream_goes_on_with_its_buffer(expected):
    assert go_on_online(OnlineLearner("adapted", BERT)) == pytest.approx(expected["adapted"], abs=1e-3)


def test_a_halved_sweep_is_compared_and_its_dropped_job_can_finish(expected, checks_in_this_process, capsys):
    assert "went on" in perdure_says(capsys, "resume", "halved", "--trust")
    assert len(json.loads(perdure_says(capsys, "compare", "halved", "--json"))["groups"]) == 1
    (dropped,) = (job for job in Path("halved").glob("0*") if result(job)["status"] == "paused")
    perdure.resume(dropped)
    assert losses(dropped) == pytest.approx(expected["halved"], abs=1e-3)


def write_folders():
    copy_inputs()
    expected = {}
    for name, (inputs, settings) in RUNS.items():
        perdure.run([*inputs, *settings.split(), f"out=whole/{name}"])
        expected[name] = outcome_and_answers(f"whole/{name}", inputs)
        interrupt([*inputs, *settings.split(), f"out={name}"], step=9)

    torch.manual_seed(0)
    rows = {name: [(x, int(x[at] > 0)) for x in X] for at, name in enumerate(("first", "second"))}
    tasks = {name: {"train": own[:16], "test": own[16:]} for name, own in rows.items()}
    module = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
    perdure.run([*SHORT.split(), "adapter.rank=2", "out=own"], tasks=tasks, model=module)
    expected["own"] = own_predictions()

    perdure.run([*BERT, *TEXT.split(), "adapter.rank=2", "benchmark.n_tasks=1", "out=whole/start"])
    learner = OnlineLearner("whole/start", ["method=der_pp", "replay.size=4"])
    go_on_online(learner)
    learner.start_task()
    learner.save("adapted")
    expected["adapted"] = go_on_online(learner)

    halving = ["hydra/sweeper=halving", "hydra.sweeper.keep=[0.5]", IN_THIS_PROCESS, "optimizer.lr=1e-6,0.05"]
    digits = "benchmark.n_tasks=2 train.steps_per_task=8 model.pretrain_steps=0 model.hidden=[8] adapter.rank=2"
    perdure.sweep([*digits.split(), *halving, "out=halved"])
    (dropped,) = (job for job in Path("halved").glob("0*") if result(job)["status"] == "paused")
    expected["halved"] = losses(perdure.resume(shutil.copytree(dropped, "whole/dropped"))["folder"])

    store("format2", expected)


if __name__ == "__main__":
    write_folders()
