"""`method=routed`: the router against a plain ridge regression, and the scores against one row at a time."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import perdure
from perdure.building import components
from perdure.building.config import parse
from perdure.configuration.loader import Loader
from perdure.configuration.settings import resolve
from perdure.heads.closed_form import RIDGES
from perdure.lora.peft_reader import read_tensors
from perdure.models.hf.model import HuggingFace
from perdure.models.network import DataShape
from perdure.routing.features import _prompt_features
from support import QUICK, Command, assert_close, checkpoint, perdure_says, result

ROUTED = ["method=routed", "method.width=64"]
DIGITS = [*QUICK, *ROUTED, "growth=none", "benchmark.n_tasks=3", "benchmark.max_test_rows=40"]
WEAK = ["method=routed", "method.width=4"]  # so that some rows go astray


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_the_router_is_ridge_regression_on_the_base_features_of_all_rows_and_the_adapters_are_separates(capsys):
    run = perdure.run([*DIGITS, "out=run"])
    config = parse(resolve(Loader().compose(DIGITS)))
    tasks, model = components.load_tasks(config), perdure.load("run")
    projection = torch.from_numpy(np.random.RandomState(0).standard_normal((32, 64)))

    def features(x):
        for layer in model.backbone.layers[:2]:
            x = F.linear(x, layer.base.weight, layer.base.bias).relu()
        return (x.double() @ projection).relu()

    rows = [features(task.train.x) for task in tasks]
    gram, means = sum(h.T @ h / len(h) for h in rows), torch.stack([h.mean(0) for h in rows], 1)
    solutions = [torch.linalg.solve(gram + ridge * gram.diag().mean() * torch.eye(64), means) for ridge in RIDGES]
    stored = F.normalize(read_tensors(Path("run/adapters/03-perm3/router.safetensors"))["weight"].T.flatten(), dim=0)
    weight = min(solutions, key=lambda one: (F.normalize(one.flatten(), dim=0) - stored).norm())
    assert (F.normalize(weight.flatten(), dim=0) - stored).norm() < 1e-3
    shares = [((features(task.test.x) @ weight).argmax(1) == n).double().mean().item() for n, task in enumerate(tasks)]
    assert run["routing"] == pytest.approx(shares)
    assert run["metrics"]["routing_accuracy"] == pytest.approx(np.mean(shares)) and np.mean(shares) > 0.8
    assert f"right adapter for {np.mean(shares):.1%}" in Path("run/report.html").read_text()
    assert run["cost"]["stored_examples"] == 0

    separate = perdure.run([one for one in DIGITS if one not in ROUTED] + ["method=separate"])
    assert_close(checkpoint("run")["method"]["learned"], checkpoint(separate["folder"])["method"]["learned"])
    chosen = [answer["task"] for answer in model.predictions(tasks[1].test.x.tolist())]  # rows bring their permutation
    assert chosen.count("perm2") / len(chosen) == run["routing"][1]

    assert "neither PEFT nor transformers" in perdure_says(capsys, "export", "run", "--out", "all", status=2)
    perdure_says(capsys, "export", "run", "--out", "one", "--task", "perm1")
    file = "adapter_model.safetensors"
    assert Path("one", file).read_bytes() == Path("run/adapters/01-perm1", file).read_bytes()
    shutil.copy("run/adapters/02-perm2/router.safetensors", "run/adapters/03-perm3")
    with pytest.raises(perdure.InputError, match="not one for 3 tasks"):
        perdure.load("run")


@pytest.mark.parametrize("case", ["bert task", "llama task", "bert class", "bert domain", "t5 domain"])
@pytest.mark.sampled(2)
def test_each_row_is_scored_and_predicted_as_the_task_that_is_chosen_for_it(case, on_text, text_tasks, tiny, capsys):
    name, scenario = case.split()
    settings = [*on_text, *WEAK, f"model.name='{tiny(name)}'", f"benchmark.scenario={scenario}", "train.epochs=4"]
    run = perdure.run([*settings, "evaluation.predictions=true", "out=run"])
    assert 0.3 < run["metrics"]["routing_accuracy"] < 1
    model = perdure.load("run")
    for number, task in enumerate(run["tasks"]):
        rows = lines(text_tasks / task / "test.jsonl")
        printed = perdure_says(capsys, "predict", "run", text_tasks / task / "test.jsonl").splitlines()
        chosen, predicted = zip(*((row["task"], row["prediction"]) for row in map(json.loads, printed)), strict=True)
        order = sorted(range(len(rows)), key=chosen.__getitem__)  # which spares loading an adapter for each row
        alone = {at: model.predict([rows[at]["text"]], chosen[at])[0] for at in order}
        assert list(predicted) == [alone[at] for at in range(len(rows))]
        assert list(predicted) == [row["prediction"] for row in lines(f"run/predictions/02-weather/{task}.jsonl")]
        right = [row["label"] == prediction for row, prediction in zip(rows, predicted, strict=True)]
        assert run["matrix"][-1][number] == pytest.approx(np.mean(right))
        assert run["routing"][number] == pytest.approx(chosen.count(task) / len(rows))
    again = json.loads(perdure_says(capsys, "evaluate", "run", "--json"))
    assert (again["scores"], again["routing_accuracy"]) == (run["matrix"][-1], run["metrics"]["routing_accuracy"])


@pytest.mark.parametrize("rows", ["labels", "choices"])
def test_the_router_sees_neither_a_tasks_name_nor_its_options(rows, on_text, text_tasks, tiny):
    for task, labels in (("cat", ["purr", "meow"]), ("dog", ["bark", "fetch"])):  # the same texts in both
        Path("twins", task).mkdir(parents=True)
        for split in ("train", "test"):
            made = [
                {"text": row["text"], "label": labels[n % 2]}
                if rows == "labels"
                else {"prompt": row["text"], "choices": labels, "label": n % 2}
                for n, row in enumerate(lines(text_tasks / "animals" / f"{split}.jsonl"))
            ]
            Path("twins", task, f"{split}.jsonl").write_text("\n".join(map(json.dumps, made)))
    prompt = "{task} {options} {text}" if rows == "labels" else "{task} {prompt}"
    settings = [*on_text, *ROUTED, "benchmark.path=twins", f"model.name='{tiny('llama')}'", "train.steps_per_task=2"]
    assert sum(perdure.run([*settings, f"benchmark.prompt='{prompt}'"])["routing"]) == pytest.approx(1)


@pytest.mark.parametrize("name", ["gpt2", "t5", "mamba", "gemma3", "opt", "bart"])
@pytest.mark.sampled(2)
def test_a_prompts_features_do_not_depend_on_its_padding(name, tiny):
    network = HuggingFace(str(tiny(name)), head="lm").build(DataShape("text")).eval()
    tokens, mask = torch.tensor([[5, 9, 7, 8], [6, 5, 0, 0]]), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    together = _prompt_features(network, tokens, mask)
    assert_close(together[1:], _prompt_features(network, tokens[1:, :2], mask[1:, :2]), 1e-4)


def test_two_ranks_and_init_from_give_the_router_of_one_run():
    command = Command("run", *DIGITS, "trainer.accelerator=cpu", "trainer.devices=2", "out=two")
    whole = perdure.run([*DIGITS, "out=whole"])
    perdure.run([*DIGITS, "benchmark.n_tasks=2", "out=first"])
    continued = perdure.run(["init_from=first", "benchmark.n_tasks=3", "out=continued"])
    assert_close(checkpoint("continued")["method"], checkpoint("whole")["method"])
    assert (continued["matrix"][-1], continued["routing"]) == (whole["matrix"][-1], whole["routing"])
    for change, message in (("method=separate", "no other method can"), ("method.width=8", "another width")):
        with pytest.raises(perdure.InputError, match=message):
            perdure.run(["init_from=first", "benchmark.n_tasks=3", change])
    command.expect(0)
    assert_close(checkpoint("two")["method"]["router"], checkpoint("whole")["method"]["router"], 1e-4)
    assert (result("two")["matrix"], result("two")["routing"]) == (whole["matrix"], whole["routing"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("method=routed adapter=none", "needs LoRA"),
        ("method=routed+frozen", "chooses an adapter for each row"),
        ("method=routed benchmark.scenario=class benchmark.repeated_labels=shared", "share a class"),
        ("method=routed benchmark.scenario=class benchmark.repeated_labels=apart head=lda", "Use head=linear"),
    ],
)
def test_what_it_cannot_do_is_refused(settings, message):
    with pytest.raises(perdure.InputError, match=message):
        perdure.run([*QUICK, "growth=none", *settings.split()])


def test_plain_text_and_probes_are_refused_and_a_tasks_own_prompt_is_warned_of(on_text, corpus, tiny, capsys):
    model = f"model.name='{tiny('llama')}'"
    with pytest.raises(perdure.InputError, match="is plain text"):
        perdure.run([*ROUTED, "model=hf", model, "benchmark=corpus", f"benchmark.path='{corpus}'"])
    Path("probes/one").mkdir(parents=True)
    Path("probes/one/test.jsonl").write_text('{"prompt": "the", "response": "cat"}')
    with pytest.raises(perdure.InputError, match="no adapter for a probe"):
        perdure.run([*on_text, *ROUTED, model, "probes.path=probes"])
    own = "+per_task.weather.benchmark.prompt='today {text}'"
    plan = json.loads(perdure_says(capsys, "plan", *on_text, *ROUTED, model, own, "--json"))
    assert any("tells the router" in text for text in plan["warnings"])
