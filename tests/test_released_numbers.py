"""A release's settings give the numbers that they gave in it, once its defaults are named as CHANGELOG.md says.

Each numbers.json in stored/ was written by running this file with its folder's name, in an empty folder, with that
release on the PYTHONPATH.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
from old_rules import run_by_old_rules
from stored_folders import STORED, copy_tiny_inputs, flat, write_made_up_inputs

import perdure
from support import losses

GROWING = "train.validate_every=2 growth.min_delta=1e9 growth.patience=1 growth.min_steps_left=1 growth.max_events=2"
DIGITS = "benchmark.n_tasks=2 train.steps_per_task=8 model.pretrain_steps=10 model.hidden=[16,16]"
CORPUS = "experiment=moe_growth benchmark.path=corpus benchmark.held_out=2 train.steps_per_task=8 model.vocabulary=300"
CORPUS += " model.size=16 model.heads=2 model.expert_size=8 model.context=16 optimizer.lr=0.02"
TEXT = "benchmark=files benchmark.path=tasks train.steps_per_task=6 optimizer.lr=0.01"
METHODS = ("ewc", "online_ewc", "si", "lwf", "replay", "der_pp", "olora", "merge", "separate", "joint")
FORMAT_1 = [
    *(f"{DIGITS} method={method}" for method in METHODS),
    *(f"{DIGITS} {GROWING} growth={kind}" for kind in ("rank", "depth", "width", "depth growth.train=lora")),
    f"{DIGITS} {GROWING} growth=width adapter=none method.space=factors",
    *(f"{CORPUS} {GROWING} growth={kind}" for kind in ("depth", "width")),
    f"{TEXT} {GROWING} model.name=bert growth=depth",
    f"{TEXT} {GROWING} model.name=llama growth=rank",
]
# Long and fast enough for each method to leave the others' path.
DIGIT_CLASSES = f"{DIGITS} optimizer.lr=0.02 adapter.rank=2 growth=none"
DIGIT_CLASSES += " benchmark.scenario=class benchmark.repeated_labels=apart"
NEWER_METHODS = ("agem", "ella", "er_ace", "ewc_lora", "first_task", "gpm", "icarl", "inflora", "n_lora", "sd_lora")
FORMAT_2 = [
    *(f"{DIGIT_CLASSES} method={method}" for method in NEWER_METHODS),
    *(f"{DIGIT_CLASSES} head={head}" for head in ("cosine", "ncm", "lda", "linear head.align=true")),
    f"{DIGIT_CLASSES} method.curvature=features",
    f"{TEXT} model.name=bert adapter=coda_prompt adapter.layers=[0,1] method=finetune",
    f"{TEXT} model.name=llama method=self_distill",
]
TABLES = "benchmark=files benchmark.path=tables"
TRAINED = f"{TABLES} model.hidden=[8] train.steps_per_task=8 optimizer.lr=0.02"
TIMELINE = "experiment=timeline benchmark.path=history.csv stream.time_column=date"
STAGES = "benchmark=files benchmark.path=stages model.name=llama train.steps_per_task=3 train.batch_size=4"
STAGES += " optimizer.lr=0.01"
FORMAT_3 = [
    f"{TABLES} benchmark.scenario=class",
    f"{TRAINED} adapter=none method=ewc_pp",
    f"{TRAINED} adapter=none method=ewc benchmark.label_column=[big,north]",
    f"{TRAINED} adapter=none method=l2_init+shrink_perturb",
    f"{TRAINED} adapter=none method=redo method.every=3 method.threshold=0.7",
    f"{TRAINED} adapter=none method=continual_backprop method.maturity=2 method.rate=0.1",
    f"{TRAINED} adapter=lora adapter.rank=1 growth=rank train.steps_per_task=32",
    f"{TIMELINE} stream.delay=5",
    "experiment=blurry benchmark.path=tables/first.csv method=replay model.hidden=[8]",
    f"{TEXT} model.name=bert benchmark.scenario=class method=routed method.width=16",
    f"{STAGES} benchmark.order=[pairs]",
    f"{STAGES} benchmark.order=[rewards] objective=grpo benchmark.metric=token_f1",
    "experiment=continual_pretraining benchmark.path=corpora model.name=llama model.max_length=16"
    " train.tokens_per_task=1000 optimizer.lr=0.01",
    f"{CORPUS} train.validate_every=1 growth.min_steps_left=1 model.blocks=1 train.batch_size=4",
]
SETTINGS = {"format1": FORMAT_1, "format2": FORMAT_2, "format3": FORMAT_3}
RELEASED_DEFAULTS = "train.equal_steps=false train.group_by_length=true head=linear benchmark.train_logits=seen"
RELEASED_FISHER = {
    "ewc_pp": "method.every=10 method.directions=16 method.shrinkage=0",
    "ewc": "method.directions=16 method.shrinkage=0 method.calibrate=false method.strength=80",
    "online_ewc": "method.directions=16 method.shrinkage=0 method.calibrate=false method.strength=80",
}
RELEASED_MOE = "model.blocks=1 model.init_std=0.02 optimizer.betas=[0.9,0.999] train.batch_size=16"
RELEASED_MOE += " schedule=cyclic_cosine schedule.floor=1e-5"


def defaults_before_format_3(settings):
    untried = ["growth.trial=false"] if GROWING in settings else []
    shrunk = ["head.shrinkage=0.5"] if "head=lda" in settings else []
    narrow = ["model.default_targets=attention"] if "model.name=llama" in settings else []
    method = next((word[7:] for word in settings.split() if word.startswith("method=")), "ewc_pp")
    fisher = RELEASED_FISHER.get(method, "") if "moe_growth" not in settings else RELEASED_MOE
    fisher += " method.strength=100" if fisher and settings.startswith(TEXT) else ""
    return [*RELEASED_DEFAULTS.split(), *untried, *shrunk, *narrow, *fisher.split()]


def further_numbers(result):
    """What the losses do not show of a stream, a reward, a growth or a closed-form head."""
    model = perdure.load(result["folder"])
    rows = [{"size": size, "age": 103, "region": "north", "big": 1, "north": 1, "label": "elk"} for size in (10, 30)]
    answers = model.predictions(rows, model.tasks[-1]) if model.saved.shape.table else ()
    probabilities = [row.get("probability") or row["probabilities"] for row in answers]
    stream = result.get("stream", {}).get("scores")
    return [stream, result.get("drift"), result["parameters"]["trainable"], probabilities]


def numbers_of(release, settings):
    """The loss of every step and every validation. From format 2 on the last scores too, for the fitted heads."""
    copy_tiny_inputs(Path())
    write_made_up_inputs(Path())
    Path("corpus").mkdir(exist_ok=True)
    shutil.copy(STORED / "format1/extending.md", "corpus/page.txt")
    run, defaults = perdure.run, []
    if release in ("format1", "format2"):
        defaults = defaults_before_format_3(settings)
        if "moe_growth" in settings and __name__ != "__main__":  # only a stored run still reads a corpus in this way
            run, settings = run_by_old_rules, f"{settings} benchmark.rules_version=2"
    result = run([*defaults, *settings.split()])
    numbers = [losses(result["folder"]), [] if release == "format1" else result["matrix"][-1]]
    if release not in ("format1", "format2"):
        numbers.append(further_numbers(result))
    return [round(number, 6) for number in flat(numbers) if number is not None]


def assert_as_released(release, settings):
    stored = json.loads((STORED / release / "numbers.json").read_text())
    assert numbers_of(release, settings) == pytest.approx(stored[settings], abs=1e-4)


@pytest.mark.parametrize(
    ("release", "settings"), [(name, one) for name in ("format1", "format2") for one in SETTINGS[name]]
)
def test_every_number_is_as_it_was(release, settings):
    assert_as_released(release, settings)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("settings", FORMAT_3)
def test_every_number_of_format_3_is_as_it_was(settings):
    assert_as_released("format3", settings)


if __name__ == "__main__":
    release = sys.argv[1]
    lines = (f"{json.dumps(settings)}: {json.dumps(numbers_of(release, settings))}" for settings in SETTINGS[release])
    (STORED / release / "numbers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
