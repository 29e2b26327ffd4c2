"""The README's commands as they stand, the list of keys, and every link."""

import glob
import json
import os
import re
import runpy
import shlex
import signal
from pathlib import Path

import pytest

import perdure
from support import Command, perdure_says, result, stand_in, wait_for

ROOT = Path(__file__).parents[1]
BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)


def commands(block):
    return [shlex.split(line, comments=True) for line in block.splitlines()]


def follow(block, capsys):
    """Returns what each command printed. Those that start processes or wait for a signal get one of their own."""
    printed = []
    for program, *words in commands(block):
        assert program == "perdure"
        arguments = [found for word in words for found in sorted(glob.glob(word)) or [word]]  # noqa: PTH207
        if arguments[0] == "watch":
            command = Command(*arguments)
            wait_for(lambda command=command: "http://127.0.0.1" in command.out or not command.process.is_alive())
            os.kill(command.process.pid, signal.SIGINT)
            printed.append(command.expect(130).out)
        elif "-m" in arguments:
            printed.append(Command(*arguments).expect(0).out)
        else:
            printed.append(perdure_says(capsys, *arguments))
    return printed


def test_the_demo(capsys):
    assert len(BLOCKS) == 4, "each block needs a test"
    assert commands(BLOCKS[0]) == [["make", "demo"], ["make", "test"]]
    (printed,) = follow(
        re.search(r"^demo: install\n\t\$\(BIN\)/(.*)", (ROOT / "Makefile").read_text(), re.M)[1], capsys
    )
    (sweep,) = Path("results/runs").iterdir()
    scores = {
        method: [result(job)["metrics"] for job in sweep.glob(f"*={method},*")] for method in ("finetune", "ewc_pp")
    }
    for plain, protected in zip(scores["finetune"], scores["ewc_pp"], strict=True):
        assert protected["average"] > 0.9 > 0.7 > plain["average"]
        assert protected["forgetting"] <= 0.06
    assert (sweep / "report.html").exists() and "The winner is ewc_pp, clearly ahead of finetune" in printed


def test_the_first_experiment(tiny_bert, capsys):
    Path("examples").symlink_to(ROOT / "examples")
    stand_in("sentence-transformers/all-MiniLM-L6-v2", tiny_bert)
    _, predicted, exported = follow(BLOCKS[1], capsys)
    assert "agrees with `perdure predict`" in exported
    assert len(result("runs/classes")["seen"]) == 5 and all(json.loads(line) for line in predicted.splitlines())
    _, predicted, *_ = follow(BLOCKS[2], capsys)
    assert {json.loads(line)["prediction"] for line in predicted.splitlines()} <= {"account", "billing", "delivery"}
    assert [result("runs/adapted")["online"][name] for name in ("examples", "skipped", "malformed")] == [5, 1, 0]
    assert Path("runs/merged/adapter_model.safetensors").exists()

    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/online.md").read_text(), re.S)[1], {})
    assert perdure.load("runs/wednesday").tasks == ["reviews", "tickets"]


def test_the_sweep(capsys):
    briefly = BLOCKS[3].replace("out=runs/grid", "out=runs/grid train.steps_per_task=20 model.pretrain_steps=30")
    planned, swept, resumed, compared, *_ = follow(briefly, capsys)
    assert "6 jobs." in planned
    assert swept == resumed
    assert "ranked by the validation forgetting" in compared
    assert len(list(Path("runs/grid").glob("*/result.json"))) == 6


def test_the_list_of_keys_is_that_of_the_schemas():
    expected = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text() == expected, "run `make docs`"


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("results/*.md")], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for place, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / place if place else page
        assert target.exists(), place
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_modules_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    places = {path: ROOT / ("" if path.startswith("tests/") else "src/perdure") / path for path in named}
    assert named and not [path for path, place in places.items() if not place.exists()]
