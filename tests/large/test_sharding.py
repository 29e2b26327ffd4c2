"""`trainer.strategy=fsdp` on two CPU ranks."""

import json
import shutil
from pathlib import Path

import pytest

import perdure
from perdure.checkpointing import tensor_tree
from perdure.selftest import inputs
from support import CONF, QUICK, Command, assert_close, assert_same_run, checkpoint, perdure_says, result

FSDP = ["trainer.accelerator=cpu", "trainer.devices=2", "trainer.strategy=fsdp"]
EXACT = ["method.labels=observed", "method.every=2", "method.strength=1", "optimizer=sgd", "optimizer.lr=0.1"]


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Answers differ in length, a rank has one more batch to score, and an epoch ends in a step of one row."""
    tasks = inputs.write_text_tasks(tmp_path_factory.mktemp("uneven"), rows=11)
    model = inputs.save_llama(tmp_path_factory.mktemp("llama"))
    sizes = ["train.steps_per_task=6", "train.batch_size=5", "train.eval_batch_size=4"]
    return ["benchmark=files", f"benchmark.path={tasks}", f"model.name={model}", *sizes]


def sharded(*overrides, **options):
    return Command("run", "--config-dir", CONF, *overrides, *FSDP, **options)


def assert_matches(folder, one):
    assert_close(checkpoint(folder)["weights"], checkpoint(one["folder"])["weights"], 1e-5)
    for key in ("matrix", "untrained", "steps", "parameters"):
        assert result(folder)[key] == one[key]
    assert result(folder)["environment"]["base"] == one["environment"]["base"]


def test_two_ranks_match_one_resume_to_the_bit_after_a_kill_and_open_under_ddp(uneven, capsys):
    grows = ["growth=rank", "train.validate_every=2", "growth.min_delta=1e9", "growth.patience=1"]
    overrides = [*uneven, *EXACT, *grows, "growth.min_steps_left=1", "checkpoint.every_n_steps=2"]
    one = perdure.run(overrides)
    said = sharded(*overrides, "out=whole").expect(0).err
    assert_matches("whole", one)
    assert one["growth"] and all("was not learned" in line for line in said.splitlines() if "Warning" in line)
    assert json.loads(perdure_says(capsys, "evaluate", "whole", "--json"))["scores"] == one["matrix"][-1]

    death = ["method=faulty", "method.fault=SIGKILL", "method.task=second", "method.start=3", "method.rank=1"]
    sharded(*overrides, *death, "method.notes=notes", "out=killed").expect(1)
    assert 0 < checkpoint("killed")["record"]["steps"]["taken"] < 12
    shutil.copytree("killed", "copy")
    Command("resume", "killed", "--trust").expect(0)
    assert_same_run("killed", "whole")
    Command("resume", "copy", "--trust", "trainer.strategy=ddp").expect(0)
    assert_matches("copy", one)


def test_a_run_of_one_device_goes_on_sharded_and_no_rank_holds_a_whole_matrix(uneven):
    overrides = [*uneven, "method=faulty", *EXACT, "method.task=second", "method.start=2"]
    with pytest.raises(perdure.Interrupted):
        perdure.run([*overrides, "method.fault=SIGTERM", "method.notes=notes", "out=run"], CONF)
    Command("resume", "run", "--trust", *FSDP).expect(0)
    assert_matches("run", perdure.run([*uneven, *EXACT]))
    halves = [tensor_tree.read(Path(f"notes/rank-{rank}"))["weights"] for rank in range(2)]
    name = "backbone.model.layers.1.mlp.up_proj.base.weight"
    assert [list(half[name].shape) for half in halves] == [[48, 32], [48, 32]]
    assert not halves[0][name].equal(halves[1][name])


@pytest.mark.parametrize(
    "settings",
    [
        # A pass over the task, and a forward pass for each task that a rank happens to draw from the buffer.
        "method=ewc method.labels=observed method.strength=1 replay.size=6 train.accumulate=2 train.batch_size=3",
        "method=lwf model.gradient_checkpointing=true train.pack=true",
    ],
)
def test_ranks_with_unequal_passes_do_not_deadlock(settings, uneven):
    overrides = [*uneven, "optimizer=sgd", "optimizer.lr=0.1", *settings.split()]
    sharded(*overrides, "out=two").expect(0)
    assert_matches("two", perdure.run(overrides))


def test_a_fisher_that_is_measured_row_by_row_and_a_closed_form_head(tiny, image_tasks):
    data = ["benchmark=files", f"benchmark.path={image_tasks}", f"model.name={tiny('dinov2')}", "train.batch_size=5"]
    overrides = [*data, *EXACT, "train.steps_per_task=2", "head=lda", "adapter=l2p", "method.space=factors"]
    sharded(*overrides, "out=two").expect(0)
    assert result("two")["matrix"] == perdure.run(overrides)["matrix"]


def test_a_model_that_is_built_whole_is_sharded_afterwards():
    overrides = [*QUICK, "model.hidden=[33,31]", "method.labels=observed", "growth=none"]
    sharded(*overrides, "out=two").expect(0)
    assert_matches("two", perdure.run(overrides))


def test_ddp_with_kept_ranks_and_a_second_forward_pass(uneven):
    overrides = [*uneven, "method=olora", "replay.size=6", "optimizer=sgd", "optimizer.lr=0.1"]
    Command("run", *overrides, *FSDP[:2], "out=two").expect(0)
    assert_matches("two", perdure.run(overrides))


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("llama", ["growth=depth"], "cannot work with growth=depth"),
        ("llama", ["adapter=none", "method=finetune"], "needs a frozen base"),
        ("resnet", [], "finds no layers"),
    ],
)
def test_what_cannot_be_sharded_is_refused_by_name(model, settings, message, tiny, text_tasks, image_tasks, capsys):
    data = ["benchmark=files", f"benchmark.path={image_tasks if model == 'resnet' else text_tasks}"]
    said = perdure_says(capsys, "plan", *data, f"model.name={tiny(model)}", *FSDP, *settings, status=2)
    assert "trainer.strategy=fsdp" in said and message in said
