import json
import math
import os
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

import perdure
from perdure.benchmarks.linear_update import LinearUpdate
from perdure.building import components
from perdure.building.config import parse
from perdure.configuration.loader import Loader
from perdure.configuration.settings import resolve
from perdure.runs.loop import TaskLoop
from perdure.streams.epochs import Epochs
from perdure.streams.source import TaskRows
from perdure.system.seeding import derive
from support import GROWING, QUICK, assert_close, assert_same_run, checkpoint, events, result


def test_the_folder_and_the_record():
    outcome = perdure.run([*QUICK, "out=run"])
    files = {path.relative_to("run").as_posix() for path in Path("run").rglob("*.*")} - {".lock"}
    adapter = ("adapter_config.json", "adapter_model.safetensors", "fisher.safetensors", "perdure.json")
    adapter += ("calibration.safetensors",)
    assert files == {
        *("result.json", "config.yaml", "events.jsonl", "report.html", "base.safetensors"),
        *(f"checkpoints/{name}.safetensors" for name in ("latest", "previous", "best")),
        *(f"adapters/{task}/{name}" for task in ("01-perm1", "02-perm2") for name in adapter),
    }
    record = result("run")
    assert outcome == record | {"folder": str(Path("run").absolute())}
    assert (record["format"], record["status"], record["metric"]) == (1, "finished", "accuracy")
    assert record["rows"] == {task: {"train": 1170, "validation": 130, "test": 497} for task in ("perm1", "perm2")}
    for scores, rows in ((record, 497), (record["validation"], 130)):
        counts = np.array([scores["untrained"], *scores["matrix"]]) * rows
        assert counts.shape == (3, 2)
        np.testing.assert_allclose(counts, counts.round())
    assert 0 < record["seconds"]["train"] + record["seconds"]["evaluate"] < record["seconds"]["total"]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["method"]["strength"] == 20
    assert all("lora_" in name for name in checkpoint("run")["weights"]), "no checkpoint holds the frozen base"


def test_the_seed_decides_the_result():
    first = perdure.run([*QUICK, *GROWING, "seed=3"])
    torch.manual_seed(99)
    assert_same_run(perdure.run([*QUICK, *GROWING, "seed=3"])["folder"], first["folder"])
    assert perdure.run([*QUICK, *GROWING, "seed=4"])["matrix"] != first["matrix"]


def test_the_callers_random_numbers_are_left_alone():
    def draws(between):
        torch.manual_seed(7)
        np.random.seed(7)
        between()
        return torch.rand(1).item(), np.random.rand()

    assert draws(lambda: perdure.load(perdure.run(["experiment=lora_demo"])["folder"])) == draws(lambda: None)


def test_training_equals_a_plain_pytorch_loop():
    overrides = [*QUICK, "method=finetune", "growth=none", "guard.max_grad_norm=0.3", "optimizer.weight_decay=0.1"]
    config = parse(resolve(Loader().compose(overrides)))
    built = components.build(config, components.load_tasks(config))
    trained = {name: p for name, p in built.network.named_parameters() if p.requires_grad}
    matrix = []
    for task in built.sequence.tasks:
        rows, optimizer = task.splits["train"], torch.optim.AdamW(trained.values(), 3e-3, weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        epochs = Epochs()
        epochs.begin_task(TaskRows(len(rows), len(rows), 64, derive(0, "batches", task.name)))
        for step in range(20):
            indices = epochs.rows(step)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(built.network.backbone(rows.x[indices]), rows.targets[indices]).backward()
            torch.nn.utils.clip_grad_norm_(trained.values(), 0.3)
            optimizer.step()
            schedule.step()
        tests = [other.splits["test"] for other in built.sequence.tasks]
        matrix.append([(built.network.backbone(t.x).argmax(1) == t.targets).sum().item() / len(t) for t in tests])
    outcome = perdure.run(overrides)
    assert_close(checkpoint(outcome["folder"])["weights"], {k: v.detach() for k, v in trained.items()}, 1e-5)
    assert outcome["matrix"] == matrix


def test_lora_demo_learns_the_update_and_moves_only_its_factors(monkeypatch):
    loops, run = [], TaskLoop.run
    monkeypatch.setattr(TaskLoop, "run", lambda loop, *arguments: (loops.append(loop), run(loop, *arguments))[1])
    outcome = perdure.run(["experiment=lora_demo", "out=run"])
    assert (outcome["metric"], outcome["higher_is_better"], outcome["steps"]["taken"]) == ("mse", False, 50)
    assert outcome["matrix"][0][0] < outcome["untrained"][0] / 2
    (layer,) = loops[0].network.backbone.layers
    assert (layer.in_features, layer.out_features, layer.rank, layer.scale) == (4, 8, 4, 2)
    assert_close({f"layers.0.{k}": v for k, v in layer.base.state_dict().items()}, load_file("run/base.safetensors"))
    update = torch.from_numpy(LinearUpdate().update("update1"))
    assert (layer.delta_weight() - update).norm() < 0.2 * update.norm()


def test_accumulation_equals_one_large_batch():
    # 1170 = 18 × 64 + 18, so an epoch's last step is small and splits unevenly.
    common = [*QUICK, "method.labels=observed"]
    whole, split = perdure.run(common), perdure.run([*common, "train.batch_size=16", "train.accumulate=4"])
    assert_close(checkpoint(split["folder"])["weights"], checkpoint(whole["folder"])["weights"], 1e-5)
    for key in ("loss", "penalty"):
        ours, theirs = ([step[key] for step in events(run["folder"], "step")] for run in (split, whole))
        assert ours == pytest.approx(theirs, rel=1e-3)


def test_a_saved_adapter_and_its_heads_give_the_recorded_scores_in_peft(on_text, tiny_bert, text_tasks):
    outcome = perdure.run([*on_text, "train.epochs=4", "out=run"])
    assert outcome["untrained"] == [None, None]
    assert outcome["matrix"][0][1] is None
    assert outcome["metrics"]["learning"] > 0.8
    folder = Path("run/adapters/02-weather")
    model = peft.PeftModel.from_pretrained(AutoModel.from_pretrained(tiny_bert), folder).eval()
    tokenizer, heads = AutoTokenizer.from_pretrained(tiny_bert), load_file(folder / "heads.safetensors")
    scores = []
    for head in json.loads((folder / "perdure.json").read_text())["heads"]:
        rows = [json.loads(line) for line in (text_tasks / head["name"] / "test.jsonl").read_text().splitlines()]
        pooled = torch.cat([model(**tokenizer(row["text"], return_tensors="pt"))[0].mean(1) for row in rows])
        logits = pooled @ heads[f"{head['tensors']}.weight"].T + heads[f"{head['tensors']}.bias"]
        scores.append(
            sum(head["labels"][i] == row["label"] for i, row in zip(logits.argmax(1), rows, strict=True)) / 31
        )
    assert scores == outcome["matrix"][1]
    first_head = {k: v for k, v in heads.items() if k.startswith("0.")}
    assert_close(load_file("run/adapters/01-animals/heads.safetensors"), first_head)


def test_a_pretrained_model_trains_with_its_dropout_on(on_text):
    # One step is the whole training set, and nothing moves, so only dropout can change the loss.
    outcome = perdure.run([*on_text, "train.batch_size=100", "optimizer.lr=1e-30", "benchmark.n_tasks=1"])
    losses = [step["loss"] for step in events(outcome["folder"], "step")]
    assert max(losses) - min(losses) > 1e-3
    assert len({event["loss"] for event in events(outcome["folder"], "validation")}) == 1


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_bf16_learns_with_float32_adapters(on_text, precision):
    exact, rounded = (perdure.run([*on_text, "train.epochs=4", f"trainer.precision={p}"]) for p in (32, precision))
    stored = checkpoint(rounded["folder"])
    assert {t.dtype for t in [*stored["weights"].values(), *stored["method"]["terms"][0]["fisher"].values()]} == {
        torch.float32
    }
    first, first_exact = (events(run["folder"], "step")[0]["loss"] for run in (rounded, exact))
    assert first != first_exact
    assert rounded["metrics"]["learning"] > 0.8


@pytest.mark.parametrize("settings", [["benchmark.scenario=class"], ["benchmark.scenario=domain"], ["adapter=none"]])
def test_other_settings_learn(on_text, settings):
    outcome = perdure.run([*on_text, "train.epochs=8", "optimizer.lr=5e-3", "method.strength=0.1", *settings])
    assert outcome["metrics"]["learning"] > 0.7


def test_restore_best_ends_a_task_on_its_lowest_validation_loss():
    wild = [*QUICK, "benchmark.n_tasks=1", "growth=none", "schedule=constant", "optimizer.lr=1", "guard=none"]
    folder = perdure.run([*wild, "train.validate_every=1", "train.restore_best=true"])["folder"]
    best = min(events(folder, "validation"), key=lambda event: event["loss"])
    assert checkpoint(folder, "best")["cursor"]["step"] == best["step"] < 20
    assert_close(checkpoint(folder)["weights"], checkpoint(folder, "best")["weights"])


@pytest.mark.parametrize(("keep", "steps"), [("false", 20), ("true", 40)])
def test_the_optimiser_is_fresh_for_each_task_unless_kept(keep, steps):
    moments = checkpoint(perdure.run([*QUICK, f"train.keep_optimizer={keep}"])["folder"])["moments"]
    assert {int(state["step"]) for state in moments.values()} == {steps}


@pytest.mark.data
def test_minilm_learns_two_real_clinc_domains():
    limits = ["benchmark.n_tasks=2", "benchmark.max_train_rows=300", "benchmark.max_test_rows=90"]
    outcome = perdure.run(
        ["experiment=clinc", f"data_dir='{os.environ['PERDURE_DATA']}'", *limits, "optimizer.lr=5e-3"]
    )
    assert outcome["tasks"] == ["auto_and_commute", "banking"]
    assert outcome["metrics"]["average"] > 0.75
    assert events(outcome["folder"], "step")[0]["loss"] == pytest.approx(math.log(15), rel=0.1)
