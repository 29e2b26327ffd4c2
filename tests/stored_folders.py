"""What the tests of stored formats share: unpacking a release's folders, judging a run, and storing new ones."""

import json
import random
import shutil
from datetime import date, timedelta
from pathlib import Path

import pytest

from support import losses, result

STORED = Path(__file__).parent / "stored"
TEXTS = ["wet umbrella", "whisker meow today", "the leash"]  # in the vocabulary of the stored models
_WORDS = "purr whisker meow bark fetch leash wing nest tweet wet umbrella drizzle hot bright shade"


def copy_tiny_inputs(place):
    """The models `bert` and `llama`, and their `tasks` without the files that only format 1 is tested on."""
    misleading = shutil.ignore_patterns("dev.csv", "eval.csv")
    shutil.copytree(STORED / "format1/inputs", place, ignore=misleading, dirs_exist_ok=True)


def write_made_up_inputs(place):
    """The data that format 3 was written from, which must never change.

    It draws only with `random.random`, as Python promises no other method's numbers for later versions.
    """
    draw = random.Random(0).random

    def table(labels, rows):
        """Numbers, categories and missing cells. `big` and `north` are two labels of 0 and 1."""
        lines = ["date,size,age,region,big,north,label"]
        for row in range(rows):
            own, region = int(draw() * len(labels)), ("north", "south", "east")[int(draw() * 3)]
            size, age = 10 * (own + 1.5 * draw()), f"{ord(labels[own][0]) + 9 * draw():.1f}" if row % 11 else ""
            day = date(2024, 1, 1) + timedelta(row * 7 % rows)
            lines.append(f"{day},{size:.2f},{age},{region},{int(size > 15)},{int(region == 'north')},{labels[own]}")
        return lines

    def split(row):
        return "train" if row % 5 else "test"

    def with_splits(lines):
        return [f"{lines[0]},split", *(f"{line},{split(row)}" for row, line in enumerate(lines[1:]))]

    def text(length, first=0):
        return " ".join(_WORDS.split()[first + int(draw() * 9)] for _ in range(length))

    def stage(answers):
        return [json.dumps({"prompt": text(4), **answers(), "split": split(row)}) for row in range(24)]

    files = {
        "tables/first.csv": with_splits(table(["ant", "bee", "cow"], 90)),
        "tables/second.csv": with_splits(table(["doe", "elk", "fox"], 90)),
        "history.csv": table(["ant", "bee", "cow", "doe"], 96),
        "march.csv": with_splits(table(["ant", "bee", "gnu"], 60)),
        "april.csv": with_splits(table(["ant", "doe", "hen"], 60)),
        "gate.csv": table(["ant", "bee", "cow", "doe", "elk", "fox"], 24),
        "stages/pairs.jsonl": stage(lambda: {"chosen": text(2), "rejected": f"the {text(1, 6)}"}),
        "stages/rewards.jsonl": stage(lambda: {"response": text(3)}),
        "corpora/first.txt": [text(8) for _ in range(120)],
        "corpora/second.txt": [text(8, 6) for _ in range(120)],
    }
    for name, lines in files.items():
        Path(place, name).parent.mkdir(parents=True, exist_ok=True)
        Path(place, name).write_text("\n".join(lines) + "\n")


def unpack(release):
    """Copy the release's folders to the working directory, and return its expected.json."""
    shutil.copytree(STORED / release, Path(), dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def flat(value):
    """The numbers and texts in nested lists and dicts, as one list, which `pytest.approx` can compare."""
    if isinstance(value, dict):
        value = list(value.values())
    return [leaf for part in value for leaf in flat(part)] if isinstance(value, list) else [value]


def outcome(folder):
    """The losses and scores of a finished run."""
    # A run that cannot read its checkpoints starts again, and would then end with the right numbers too.
    assert not list(Path(folder).glob("checkpoints/*.damaged"))
    found = result(folder)
    return {"losses": losses(folder), "scores": flat([found["matrix"], found.get("probes", {}).get("matrix", [])])}


def close_to(expected):
    """Equal to a dict of flat lists that differ from these only as other libraries and processors make them."""
    return {key: pytest.approx(own, abs=1e-3) for key, own in expected.items()}


def store(release, expected):
    """Copy the working directory to stored/, without `inputs`, `whole`, reports, and the name of this directory."""
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    left_out = shutil.ignore_patterns("inputs", "whole", "*.html", "*.js", "*.log", ".*")
    here = bytes(Path.cwd())
    for file in shutil.copytree(Path(), STORED / release, ignore=left_out).rglob("*"):
        if file.is_file() and here in (content := file.read_bytes()):
            # A checkpoint has a checksum, and the length of the log. A warning is what would put a path into either.
            assert file.suffix in (".yaml", ".json"), f"{file} names the directory in which it was written."
            file.write_bytes(content.replace(here, b"/moved"))
