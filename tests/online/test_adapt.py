import gzip
import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest

import perdure
from support import QUICK, Command, perdure_says, read_input_from, result, wait_for

ADAPTER = "adapters/latest/adapter_model.safetensors"


def write(name, examples):
    Path(name).write_text("".join(json.dumps(example) + "\n" for example in examples))


def test_its_folder_is_one_that_the_other_commands_accept(run, rows, capsys):
    write("feedback.jsonl", rows(30) + rows(2, quality=0.2))
    said = json.loads(perdure_says(capsys, "adapt", run, "feedback.jsonl", "--out", "out", "preset=batch", "--json"))
    assert (said["steps"], said["examples"], said["skipped"], said["strength"]) == (4, 30, 2, 2000)
    assert result("out")["online"] == said
    assert json.loads(perdure_says(capsys, "evaluate", "out", "--json"))["average"] > 0.8
    assert len(perdure_says(capsys, "predict", "out", "feedback.jsonl").splitlines()) == 32
    perdure_says(capsys, "export", "out", "--out", "adapter")
    perdure_says(capsys, "export", "out", "--out", "whole", "--merged")
    assert Path("adapter/adapter_model.safetensors").read_bytes() == Path("out", ADAPTER).read_bytes()
    assert not Path("adapter/learner.safetensors").exists()
    assert "learned online" in perdure_says(capsys, "compare", "out", run)
    for command in (["resume", "out"], ["run", "init_from=out"], ["evaluate", "out", "--after", "perm1"]):
        assert "has learned online" in perdure_says(capsys, *command, status=2)
    assert "60" in perdure_says(capsys, "adapt", "out", "feedback.jsonl", "--out", "further", "optimizer=sgd")


def test_malformed_lines_are_named_and_change_nothing(run, rows, capsys):
    good = rows(3)
    bad = {
        "not valid JSON": b"{oops",
        "one JSON object": b"[1]",
        "over 1,000,000": b"x" * 2_500_000,
        "nested too deeply": b"[" * 100_000,
        "no 'quality'": {"quality": None},
        "quality 1.5 is not": {"quality": 1.5},
        "quality True is not": {"quality": True},
        "quality nan is not": {"quality": "nan"},
        "no label '11'": {"label": 11},
        "'label' is empty": {"label": None},
        "reads 64 values": {"x": [1, 2], "task": "perm2"},
        "list of numbers": {"x": "abc"},
        "holds a list": {"task": ["a"]},
        "a slip for 'perm1'": {"task": "Perm1."},
        "cannot gain any": {"task": "other", "label": "z"},
    }
    lines = [line if isinstance(line, bytes) else json.dumps(good[0] | line).encode() for line in bad.values()]
    Path("mixed.jsonl").write_bytes(b"\r\n".join([b"", *lines, *(json.dumps(row).encode() for row in good)]))
    write("clean.jsonl", good)
    perdure_says(capsys, "adapt", run, "clean.jsonl", "--out", "clean")
    *reported, last = perdure_says(capsys, "adapt", run, "mixed.jsonl", "--out", "mixed", status=2).splitlines()
    assert f"The {len(bad)} lines that are not learned" in last
    assert len(Path("mixed/rejected.jsonl").read_text().splitlines()) == len(bad)
    assert len(reported) == len(bad) == result("mixed")["online"]["malformed"]
    for number, (line, cause) in enumerate(zip(reported, bad, strict=True), start=2):
        assert f"line {number} is not learned" in line and cause in line
    assert Path("mixed", ADAPTER).read_bytes() == Path("clean", ADAPTER).read_bytes()
    assert result("mixed")["tasks"] == ["perm1"]
    Path("one.jsonl").write_text("{broken\n" + Path("clean.jsonl").read_text())
    assert json.loads(perdure_says(capsys, "adapt", run, "one.jsonl", "--out", "one", "--json"))["malformed"] == 1


def test_standard_input_is_saved_as_it_comes_and_on_a_signal(run, rows, capsys):
    os.mkfifo("pipe")
    prepare = partial(read_input_from, Path("pipe").absolute())
    command = Command("adapt", run, "-", "--out", "out", "checkpoint.every_n_steps=5", prepare=prepare)
    write("feedback.jsonl", rows(10))
    with Path("pipe").open("w") as pipe:
        print(Path("feedback.jsonl").read_text(), file=pipe, flush=True)
        wait_for(lambda: Path("out/result.json").exists() and result("out")["online"]["steps"] == 10)
        os.kill(command.process.pid, signal.SIGTERM)
        assert "What was learned is in" in command.expect(128 + signal.SIGTERM).err
    perdure_says(capsys, "adapt", run, "feedback.jsonl", "--out", "from_file")
    assert Path("out", ADAPTER).read_bytes() == Path("from_file", ADAPTER).read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere.jsonl", "is not a file"),
        ("empty.jsonl", "no line that can be learned"),
        ("good.jsonl preset=fast", "Choices: batch, online, realtime, stable"),
        ("good.jsonl adapter.rank=2", "does not apply to online learning"),
        ("good.jsonl method=ewc", "needs a pass over each task"),
        ("good.jsonl online.treshold=1", "Did you mean 'online.threshold'"),
        ("good.jsonl online.threshold=2", "at most 1"),
        ("good.jsonl method.space=product", "can become only one for factors"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(arguments, message, run, rows, capsys):
    write("good.jsonl", rows(1))
    write("empty.jsonl", [{}])
    assert message in perdure_says(capsys, "adapt", run, *arguments.split(), "--out", "out", status=2)
    assert not Path("out").exists()


def test_an_adapter_for_each_task_is_refused_and_endless_skips_end_it(run, rows, capsys):
    write("feedback.jsonl", rows(5, label=3))
    separate = perdure.run([*QUICK, "method=separate"])["folder"]
    assert "for each task" in perdure_says(capsys, "adapt", separate, "feedback.jsonl", "--out", "out", status=2)
    guard = ["guard.max_loss=1e-12", "guard.max_consecutive_skips=3"]
    assert "last good weights" in perdure_says(capsys, "adapt", run, "feedback.jsonl", "--out", "out", *guard, status=1)
    assert result("out")["online"]["skipped_steps"] == 3


def test_a_gzipped_file_in_utf_16_gives_the_same_lines(run, rows, capsys):
    write("plain.jsonl", rows(3))
    Path("packed.jsonl.gz").write_bytes(gzip.compress(Path("plain.jsonl").read_text().encode("utf-16")))
    for file, out in (("plain.jsonl", "plain"), ("packed.jsonl.gz", "packed")):
        perdure_says(capsys, "adapt", run, file, "--out", out)
    assert Path("packed", ADAPTER).read_bytes() == Path("plain", ADAPTER).read_bytes()
