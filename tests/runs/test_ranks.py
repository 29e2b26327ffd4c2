import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import perdure
from perdure.checkpointing import tensor_tree
from support import CONF, GROWING, QUICK, Command, assert_close, assert_same_run, checkpoint, result

TWO = ["trainer.accelerator=cpu", "trainer.devices=2"]
EXACT = [*QUICK, "method.labels=observed", "growth=none"]


def two_ranks(*overrides):
    return Command("run", "--config-dir", CONF, *TWO, "out=two", *overrides)


def assert_matches_one_rank(folder, overrides):
    one = perdure.run(overrides)
    assert_close(checkpoint(folder)["weights"], checkpoint(one["folder"])["weights"], 1e-4)
    for key in ("matrix", "validation", "steps"):
        assert result(folder)[key] == one[key]


@pytest.mark.parametrize(
    "overrides",
    [
        [*EXACT, "model.hidden=[256,256]", "model.pretrain_steps=300"],
        [*EXACT, "model.hidden=[300]", "method.space=kronecker", "train.accumulate=2", "train.batch_size=31"],
        [*EXACT, "model.hidden=[300]", "adapter=none", "optimizer=sgd", "optimizer.lr=0.03", "guard=none"],
        # An epoch ends in a step of one row, which leaves the second rank without any.
        [
            *EXACT,
            *("method.space=factors", "method.every=1", "benchmark.scenario=task"),
            *("benchmark.max_train_rows=65", "train.equal_steps=false"),
        ],
    ],
    ids=["digits", "sketched and accumulated", "whole weights", "a rank without rows"],
)
def test_two_ranks_match_one(overrides):
    command = two_ranks(*overrides).expect(0)
    assert command.out.count("Results:") == command.err.count("Starting in") == 1
    lines = [line for line in command.err.splitlines() if "was not learned" not in line]  # in 20 steps
    assert all(line.startswith(("Starting in", "task ", "scoring ")) for line in lines), command.err
    assert result("two")["environment"]["ranks"] == 2
    assert_matches_one_rank("two", overrides)


@pytest.mark.parametrize(("fault", "skipped"), [("none", 0), ("nan", 1), ("spike", 1)])
def test_ranks_stay_identical_through_growth_and_a_fault_on_one(fault, skipped):
    faulty = ["method=faulty", f"method.fault={fault}", "method.rank=1", "method.start=25", "method.notes=notes"]
    two_ranks(*QUICK, *GROWING, *faulty).expect(0)
    first, second = (tensor_tree.read(Path(f"notes/rank-{rank}")) for rank in range(2))
    assert_close(second, first)
    assert first["weights"]["backbone.layers.0.lora_B"][:, -1].abs().sum() > 0
    assert (result("two")["steps"]["skipped"], len(result("two")["growth"])) == (skipped, 4)


def test_a_transformer_signalled_on_one_rank_saves_and_resumes_exactly(on_text):
    faulty = ["method=faulty", "method.fault=SIGTERM", "method.rank=1", "method.task=weather", "method.notes=notes"]
    overrides = [*on_text, "growth=rank", *GROWING, *faulty]
    assert "saved at step 51" in two_ranks(*overrides).expect(128 + signal.SIGTERM).err
    Command("resume", "two", "--trust").expect(0)
    two_ranks(*overrides, "out=reference").expect(0)
    assert_same_run("two", "reference")


def test_ranks_rehearse_without_ddp_writing_to_buffers_and_end_with_the_same_statistics(image_tasks, tiny):
    settings = ["benchmark=files", f"benchmark.path={image_tasks}", f"model.name={tiny('resnet')}", "adapter=none"]
    settings += ["method=replay", "replay.size=3", "train.steps_per_task=2"]
    settings += ["train.batch_size=4", "train.accumulate=4"]  # so some batches have no stored row
    two_ranks(*settings, "callbacks=[{_target_:broadcasts.NoBroadcasts,folder:.}]").expect(0)
    first, second = (torch.load(f"buffers-{rank}.pt") for rank in range(2))
    assert all(buffer.any() for buffer in first.values()) and first
    assert_close(second, first)


def test_a_run_resumes_on_another_number_of_ranks():
    two_ranks(*EXACT, "method=faulty", "method.fault=SIGTERM", "method.notes=notes").expect(128 + signal.SIGTERM)
    perdure.resume("two", ["trainer.devices=1"], trust=True)
    assert_matches_one_rank("two", EXACT)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raise", "Rank 1 failed: ZeroDivisionError: on cue"), ("SIGKILL", "Rank 1 was ended by SIGKILL")],
)
def test_a_failing_rank_ends_the_run_with_its_own_error(fault, message):
    assert message in two_ranks(*QUICK, "method=faulty", f"method.fault={fault}", "method.rank=1").expect(1).err
    assert result("two")["status"] == "failed"
    assert result("two")["error"].startswith(message)


def test_bad_input_is_reported_once():
    err = two_ranks(*QUICK, "adapter.targets=layer.9").expect(2).err
    assert len(err.splitlines()) == 1
    assert not Path("two").exists()


def test_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, "-m", "perdure", "run", *EXACT, "trainer.accelerator=cpu", "out=two"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Results:") == 1
    assert result("two")["environment"]["ranks"] == 2
    assert_matches_one_rank("two", EXACT)
