"""The manual's `console` blocks: each command runs, and prints the headers and sentences that the page shows."""

import os
import re
import shlex
from pathlib import Path

import pytest

from support import IN_THIS_PROCESS, perdure_says, result, stand_in

pytestmark = pytest.mark.usefixtures("checks_in_this_process")
ROOT = Path(__file__).parents[1]
FEW_STEPS = ["train.steps_per_task=2"]


def shown_commands(page):
    """Each command's arguments, with the lines that follow it."""
    for block in re.findall(r"```console\n(.*?)```", page, re.S):
        for command, output in re.findall(r"^\$ perdure (.*)\n((?:[^$].*\n|\n)*)", block.replace("\\\n", " "), re.M):
            yield shlex.split(command.replace("DIR", os.environ.get("PERDURE_DATA", "DIR"))), output.splitlines()


def follow(name, capsys, quick, but=""):
    """Run a page's commands, except for one that has the word `but`, with `quick` added to those that train."""
    page = (ROOT / "docs" / name).read_text()
    Path("examples").symlink_to(ROOT / "examples")
    for place, content in re.findall(r"Save (?:it|this) as `(mine/\S+)`.*?```yaml\n(.*?)```", page, re.S):
        Path(place).parent.mkdir(parents=True)
        Path(place).write_text(content)
    commands = [(arguments, shown) for arguments, shown in shown_commands(page) if but not in arguments]
    assert len(commands) == page.count("\n$ perdure") - bool(but)
    commands.sort(key=lambda command: command[0][0] != "run")  # a guide may open with the table that it leads to
    for arguments, shown in commands:
        if arguments[0] == "run":
            arguments += [*quick, IN_THIS_PROCESS] if "-m" in arguments else quick
        assert_shows(perdure_says(capsys, *arguments), shown)


def assert_shows(printed, shown):
    """The lines come in this order, and … stands for more. Figures are passed over, as the page's model is another."""
    remaining = (" ".join(line.split()) for line in printed.splitlines())
    for line in shown:
        if line not in ("", "…") and not re.search(r"\d\.\d|\d tokens", line):
            pattern = re.escape(" ".join(line.split())).replace("…", ".*")
            assert any(re.fullmatch(pattern, own) for own in remaining), f"{line}\nis not in its place in\n{printed}"


def test_every_page_that_shows_a_console_is_followed():
    pages = {page.name for page in ROOT.glob("docs/*.md") if "```console" in page.read_text()}
    assert pages == {
        "first-run.md",
        "configuration.md",
        "instruction-tuning.md",
        "class-incremental.md",
        "in-service.md",
    }


def test_configuration(capsys):
    follow("configuration.md", capsys, [])
    assert not Path("results").exists()


def test_a_first_run(tiny_bert, capsys):
    stand_in("sentence-transformers/all-MiniLM-L6-v2", tiny_bert)
    follow("first-run.md", capsys, ["train.steps_per_task=8"])  # enough for seeds to differ
    listed = re.findall(r"^\| `([\w.]+)/?` \| (?:the|every|what)", (ROOT / "docs/first-run.md").read_text(), re.M)
    assert len(listed) == 5 and all(Path("runs/first", name).exists() for name in listed)


@pytest.mark.data
def test_the_class_incremental_study(tiny_bert, capsys):
    stand_in("sentence-transformers/all-MiniLM-L6-v2", tiny_bert)
    follow("class-incremental.md", capsys, FEW_STEPS)
    assert [result(job)["classes_seen"] for job in Path("runs/banking/lda").glob("0*")] == [[6, 9, 12, 15]] * 9
    assert "15 classes (6, then 3 at a time)" in Path("table.tex").read_text() and Path("curve.pdf").exists()


@pytest.mark.data
def test_the_instruction_tuning_study(chat_model, capsys):
    stand_in("HuggingFaceTB/SmolLM2-135M-Instruct", chat_model("smollm2"))
    follow("instruction-tuning.md", capsys, FEW_STEPS, but="out=runs/full")
    assert Path("table.tex").read_text().count(r"\begin{table}") == 3 and Path("curve.pdf").exists()
