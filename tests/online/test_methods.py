"""Online learning with methods other than EWC++."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import perdure
from perdure.checkpointing import tensor_tree
from perdure.online import OnlineLearner
from perdure.storage.folder import RunFolder
from support import CONF, QUICK, assert_close, checkpoint, perdure_says

STREAM = ["train.batch_size=16", "optimizer.lr=1e-2", "schedule.warmup=5", "online.schedule_steps=75"]
PLAIN = ["optimizer=sgd", "optimizer.momentum=0", "optimizer.lr=0.05", "optimizer.weight_decay=0", "guard=none"]
PLAIN += ["schedule=constant", "schedule.warmup=0"]


def fed(learner, examples):
    for example in examples:
        learner.learn(example)
    return learner


def learner_state(folder):
    return tensor_tree.read(Path(folder, "adapters/latest/learner.safetensors"))


@pytest.mark.parametrize(
    "setting", ["si method.strength=5", "lwf method.strength=0.5", "replay", "der_pp", "ewc_pp+lwf"]
)
@pytest.mark.sampled(2)
def test_adapt_protects_the_runs_task_by_the_runs_method(setting, run, rows, capsys):
    trained = ["benchmark.n_tasks=1", "growth=none", "model.hidden=[48]", "model.pretrain_steps=150"]
    trained += ["train.steps_per_task=150", "optimizer.lr=1e-2", "adapter.rank=16", "adapter.alpha=16"]
    own = perdure.run([*trained, *f"method={setting}".split()])["folder"]
    Path("feedback.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(1200, task="perm2")))

    def scores(method):
        settings = [*STREAM, "online.consolidate_every=null", f"method={method}"]
        perdure_says(capsys, "adapt", own, "feedback.jsonl", "--out", method, *settings)
        return json.loads(perdure_says(capsys, "evaluate", method, "--json"))["scores"]

    (kept, learned), (unprotected, _) = scores(setting.split()[0]), scores("finetune")
    assert kept > unprotected + 0.05 and learned > 0.4


def test_lwf_steps_are_gradient_descent_on_the_loss_and_the_distance_from_the_run(run, rows):
    examples = rows(6)
    fed(OnlineLearner(run, [*PLAIN, "train.batch_size=2", "method=lwf", "method.strength=3"]), examples).save("out")
    model, teacher = perdure.load(run), perdure.load(run)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05)
    for batch in (examples[:2], examples[2:4], examples[4:]):
        x, labels = (torch.tensor([row[key] for row in batch]) for key in ("x", "label"))
        x = x[:, model.view(None).task.transform.order]
        ours, taught = ((logits / 2).log_softmax(-1) for logits in (model(x), teacher(x).detach()))
        optimizer.zero_grad()
        distance = 4 * F.kl_div(ours, taught, log_target=True, reduction="batchmean")
        (F.cross_entropy(model(x), labels) + 3 * distance).backward()
        optimizer.step()
    assert_close(perdure.load("out").state_dict(), model.state_dict(), 1e-6)


@pytest.mark.parametrize("method", ["si", "lwf", "replay", "der_pp", "ewc_pp+der_pp"])
def test_a_saved_learner_goes_on_to_the_bit(method, run, rows):
    examples = rows(20) + rows(40, task="perm2")
    buffer = ["replay.size=30"] if "re" in method or "der" in method else []
    whole = fed(OnlineLearner(run, [f"method={method}", "online.consolidate_every=25", *buffer]), examples[:32])
    whole.save("part")
    fed(whole, examples[32:]).save("whole")
    fed(OnlineLearner("part"), examples[32:]).save("again")
    assert_close(perdure.load("again").state_dict(), perdure.load("whole").state_dict())
    assert_close(learner_state("again"), learner_state("whole"))
    assert len(learner_state("whole")["replay"].get("rows", ())) == (30 if buffer else 0)


def test_the_buffer_starts_as_the_runs_own():
    own = perdure.run([*QUICK, "method=der_pp", "replay.size=40"])["folder"]
    OnlineLearner(own).save("out")
    assert_close(learner_state("out")["replay"]["rows"], checkpoint(own)["replay"]["rows"])
    assert_close(learner_state("out")["method"], checkpoint(own)["method"])


@pytest.mark.parametrize("method", ["lwf", "der_pp", "si+replay"])
@pytest.mark.parametrize(("model", "scenario"), [("bert", "class"), ("bert", "task"), ("llama", "task")])
@pytest.mark.sampled(2)
def test_a_transformer_meets_a_new_task_with_new_labels(method, model, scenario, on_text, tiny):
    settings = [f"model.name='{tiny(model)}'", f"benchmark.scenario={scenario}", "benchmark.max_test_rows=4"]
    own = perdure.run([*on_text, *settings, "head=linear", "train.steps_per_task=3", f"method={method}"])["folder"]
    learner = OnlineLearner(own, [f"method={method}", "online.consolidate_every=3", "schedule.warmup=0"])
    for label, task in [("cat", "animals"), ("meow", "new"), ("bark", "new"), ("rain", "weather"), ("wet", "new")] * 2:
        learner.learn({"text": f"the {label}", "label": label, "task": task, "quality": 1})
    learner.save("out")
    assert [learner.statistics()[name] for name in ("steps", "consolidations")] == [10, 3]
    assert learner.predictions(["the cat"], "new") == list(perdure.load("out").predictions(["the cat"], "new"))


def test_a_method_from_outside_is_found_in_its_config_dir(run, rows):
    settings = ["method=faulty", "method.task=never", "method.space=factors"]
    assert fed(OnlineLearner(run, settings, config_dir=CONF), rows(3)).statistics()["penalty"] > 0


@pytest.mark.parametrize(
    ("method", "lack"),
    [
        *((name, "a pass over each task") for name in ("ewc", "online_ewc", "si+ewc")),
        *((name, "ends of tasks") for name in ("olora", "merge", "separate", "joint", "gpm", "sd_lora")),
        ("er_ace", "each task's classes"),
    ],
)
def test_a_need_that_a_stream_cannot_meet_is_named(method, lack, run):
    with pytest.raises(perdure.InputError, match=f"{method.split('+')[-1]} needs .*{lack}"):
        OnlineLearner(run, [f"method={method}"])


def test_a_regulariser_that_finds_no_state_says_so(run, warnings):
    OnlineLearner(run, ["method=si"])
    assert "no state for SynapticIntelligence" in warnings()


def test_a_new_strength_reaches_the_rehearsal(run, rows):
    changed = OnlineLearner(run, ["method=replay"])
    changed.strength = 0.25
    fed(changed, rows(5)).save("changed")
    fed(OnlineLearner(run, ["method=replay", "method.strength=0.25"]), rows(5)).save("given")
    assert_close(perdure.load("changed").state_dict(), perdure.load("given").state_dict())


def test_ewc_pp_takes_its_own_fisher_out_of_a_combination():
    settings = ["method=online_ewc+ewc_pp", "method.ewc_pp.space=factors", "method.ewc_pp.strength=300"]
    own = perdure.run([*QUICK, *settings])["folder"]
    learner = OnlineLearner(own, ["method=ewc_pp"])
    learner.save("out")
    assert learner.strength == 300
    assert_close(learner_state("out")["method"], checkpoint(own)["method"]["ewc_pp"])


def test_a_subclass_keeps_its_state_and_sees_the_stream(rows):
    Path("mine/method").mkdir(parents=True)
    Path("mine/method/noting.yaml").write_text("_target_: meddling.Noting")
    own = perdure.run([*QUICK, "method=noting"], "mine")["folder"]
    examples = rows(5)
    fed(OnlineLearner(own, ["method=noting", "online.consolidate_every=3"], trust=True), examples).save("out")
    labels = [row["label"] for row in examples]
    assert learner_state("out")["method"]["last"] == checkpoint(own)["method"]["last"] | {
        "part 1 of the stream": [2, labels[2]],
        "part 2 of the stream": [4, labels[4]],
    }


def test_a_subclass_of_ewc_pp_takes_a_fisher_and_a_preset_as_ewc_pp_does(rows):
    perdure.run([*QUICK, "method=online_ewc", "method.strength=3", "out=run"])
    for changes, strength in (([], 3), (["preset=stable"], 5000)):
        ours = fed(OnlineLearner("run", ["method=ewc_pp", *changes]), rows(3)).statistics()
        theirs = fed(OnlineLearner("run", ["method=faulty", *changes], config_dir=CONF), rows(3)).statistics()
        assert theirs == ours and ours["strength"] == strength and ours["penalty"] > 0


def test_a_run_without_its_checkpoints_passes_on_its_fisher(run, rows, warnings):
    shutil.copytree(run, "bare", ignore=shutil.ignore_patterns("checkpoints"))
    assert fed(OnlineLearner("bare"), rows(3)).statistics() == fed(OnlineLearner(run), rows(3)).statistics()
    assert "latest.safetensors is missing" in warnings()


def test_so_does_a_combination_without_its_checkpoints(rows):
    perdure.run([*QUICK, "method=lwf+ewc_pp", "out=run"])
    whole = fed(OnlineLearner("run", ["method=ewc_pp"]), rows(3)).statistics()
    shutil.rmtree("run/checkpoints")
    assert fed(OnlineLearner("run", ["method=ewc_pp"]), rows(3)).statistics() == whole
    assert whole["penalty"] > 0


def test_the_runs_own_method_can_be_changed_without_its_config_dir():
    perdure.run([*QUICK, "method=faulty+lwf", "method.faulty.start=7", "out=run"], CONF)
    OnlineLearner("run", ["method.faulty.strength=9"], trust=True).save("out")
    before, after = (RunFolder(Path(name)).read_config()["method"] for name in ("run", "out"))
    assert after == before | {"faulty": before["faulty"] | {"strength": 9}}
