"""docs/in-service.md: its own commands, and its own script in a process that has neither perdure nor torch."""

import json
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
from test_guides import ROOT, assert_shows

from support import perdure_says, result, stand_in
from tiny_models import FILLER, WORDS

PAGE = (ROOT / "docs/in-service.md").read_text()


def follow(capsys):
    (script,) = re.findall(r"```python\n(.*?)```", PAGE, re.S)
    Path("serve.py").write_text(script)
    commands = 0
    for block in re.findall(r"```console\n(.*?)```", PAGE, re.S):
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n|\n)*)", block.replace("\\\n", " "), re.M):
            program, *arguments = shlex.split(command)
            printed = perdure_says(capsys, *arguments) if program == "perdure" else in_a_shell(command)
            assert_shows(printed, shown.splitlines())
            commands += 1
    assert commands == PAGE.count("\n$ ") and [path.name for path in Path("months").iterdir()] == ["gate.csv"]

    served = [line.split() for line in printed.splitlines()]
    predicted = perdure_says(capsys, "predict", "runs/march", "examples/questions.txt").splitlines()
    for (label, probability), row in zip(served, map(json.loads, predicted), strict=True):
        assert (label, float(probability)) == (row["prediction"], pytest.approx(row["probability"], abs=6e-3))
    labels = json.loads(Path("shipped/labels.json").read_text())
    assert len(labels) == 8 and "billing" in labels and not {"", "discount", "invoice"} & set(labels)
    assert all(result(f"runs/{month}")["gate"]["passed"] for month in ("february", "march"))


def in_a_shell(command):
    command = re.sub("^python", f"{shlex.quote(sys.executable)} -X importtime", command)
    ended = subprocess.run(command, shell=True, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
    assert not re.search(r"\| +(perdure|torch|transformers)$", ended.stderr, re.M)
    return ended.stdout


def test_three_months_and_a_server(tiny_bert, capsys):
    """The tiny model knows few words, so each label's rows get one of those."""
    stand_in("sentence-transformers/all-MiniLM-L6-v2", tiny_bert)
    shutil.copytree(ROOT / "examples/months", "examples/months")
    labels = pandas.read_csv("examples/months/gate.csv").label.unique()
    word_of, draw = dict(zip(labels, WORDS[len(FILLER) :], strict=False)), random.Random(0)
    for path in sorted(Path("examples/months").iterdir()):
        rows = pandas.read_csv(path)
        texts = [" ".join([*[word_of[label]] * 20, *draw.choices(FILLER, k=4)]) for label in rows.label]
        rows.assign(text=texts).to_csv(path, index=False)
    Path("examples/questions.txt").write_text("purr\nbark fetch the leash today\n")
    follow(capsys)


@pytest.mark.data
def test_with_minilm(capsys):
    Path("examples").symlink_to(ROOT / "examples")
    follow(capsys)
    assert result("runs/march")["gate"]["after"] > 0.9
