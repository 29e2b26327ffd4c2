"""A release's settings give the numbers that they gave in it.

stored/format1/numbers.json was written by running this file, in an empty folder, with that release on the PYTHONPATH.
"""

import json
import shutil
from pathlib import Path

import pytest

import perdure

STORED = Path(__file__).parent / "stored/format1"
GROWING = "train.validate_every=2 growth.min_delta=1e9 growth.patience=1 growth.min_steps_left=1 growth.max_events=2"
DIGITS = "benchmark.n_tasks=2 train.steps_per_task=8 model.pretrain_steps=10 model.hidden=[16,16]"
CORPUS = "experiment=moe_growth benchmark.path=corpus benchmark.held_out=2 train.steps_per_task=8 model.vocabulary=300"
CORPUS += " model.size=16 model.heads=2 model.expert_size=8 model.context=16 optimizer.lr=0.02"
TEXT = "benchmark=files benchmark.path=tasks train.steps_per_task=6 optimizer.lr=0.01"
METHODS = ("ewc", "online_ewc", "si", "lwf", "replay", "der_pp", "olora", "merge", "separate", "joint")
SETTINGS = [
    *(f"{DIGITS} method={method}" for method in METHODS),
    *(f"{DIGITS} {GROWING} growth={kind}" for kind in ("rank", "depth", "width", "depth growth.train=lora")),
    f"{DIGITS} {GROWING} growth=width adapter=none method.space=factors",
    *(f"{CORPUS} {GROWING} growth={kind}" for kind in ("depth", "width")),
    f"{TEXT} {GROWING} model.name=bert growth=depth",
    f"{TEXT} {GROWING} model.name=llama growth=rank",
]


@pytest.fixture
def estimate_of_memory():
    """Runs here make theirs, which must change no number."""


def losses_of(settings):
    """Of every step and every validation."""
    shutil.copytree(STORED / "inputs", Path(), ignore=shutil.ignore_patterns("dev.csv", "eval.csv"), dirs_exist_ok=True)
    Path("corpus").mkdir(exist_ok=True)
    shutil.copy(STORED / "extending.md", "corpus/page.txt")
    events = Path(perdure.run(settings.split())["folder"], "events.jsonl").read_text().splitlines()
    return [round(event["loss"], 6) for event in map(json.loads, events) if event["event"] in ("step", "validation")]


@pytest.mark.parametrize("settings", SETTINGS)
def test_every_loss_is_as_it_was(settings):
    assert losses_of(settings) == pytest.approx(json.loads((STORED / "numbers.json").read_text())[settings], abs=1e-4)


if __name__ == "__main__":
    lines = (f"{json.dumps(settings)}: {json.dumps(losses_of(settings))}" for settings in SETTINGS)
    (STORED / "numbers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
