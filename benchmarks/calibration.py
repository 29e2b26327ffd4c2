"""After a series of updates: the calibration error of `predict`, and the shares of rows that it marks as unfamiliar.

    python benchmarks/calibration.py DATA WORK clinc|dbpedia|digits [--seed 0] [--rows-a-class N] [KEY=VALUE ...]

DATA holds the shipped benchmarks' data, and WORK is an empty folder. Some of the data set's groups (CLINC150's domains,
or else classes) are never trained on. The others' classes arrive evenly over the first run and the updates, each with
70% of its rows, and the rest are spread over that and the later months. Each month is deleted once it is learned.
"""

import argparse
import contextlib
import gzip
import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import perdure
from perdure import cli

UNSEEN_GROUPS = {"clinc": 2, "dbpedia": 4, "digits": 2}
UPDATES = {"clinc": 12, "dbpedia": 3, "digits": 3}
BINS = 15


def read(data: Path, name: str, split: str) -> list[dict]:
    if name == "digits":
        digits = load_digits()
        rows = [
            {"input": Image.fromarray((15 * pixels).astype(np.uint8)), "label": str(digit), "group": str(digit)}
            for pixels, digit in zip(digits.images, digits.target, strict=True)
        ]
        random.Random(0).shuffle(rows)
        return rows[:900] if split == "train" else rows[900:]
    files = sorted(data.glob(f"{'clinc150/*' if name == 'clinc' else 'text_tasks/dbpedia'}/{split}.jsonl.gz"))
    return [
        {"input": row["text"], "label": row["label"], "group": file.parent.name if name == "clinc" else row["label"]}
        for file in files
        for row in map(json.loads, gzip.decompress(file.read_bytes()).splitlines())
    ]


def months(rows: list[dict], count: int, rows_a_class: int | None, draw: random.Random) -> list[list[dict]]:
    by_class: dict[str, list[dict]] = {}
    for row in draw.sample(rows, len(rows)):
        by_class.setdefault(row["label"], []).append(row)
    found: list[list[dict]] = [[] for _ in range(count)]
    for place, own in enumerate(by_class.values()):
        first = place * count // len(by_class)
        for row in own[:rows_a_class]:
            found[first if draw.random() < 0.7 else draw.randrange(first, count)].append(row)
    return found


def write(folder: Path, rows: list[dict]) -> Path:
    folder.mkdir(parents=True)
    if isinstance(rows[0]["input"], str):
        lines = [json.dumps({"text": row["input"], "label": row["label"]}) for row in rows]
        (folder / "rows.jsonl").write_text("\n".join(lines))
        return folder / "rows.jsonl"
    for number, row in enumerate(rows):
        (folder / row["label"]).mkdir(exist_ok=True)
        row["input"].save(folder / row["label"] / f"{number}.png")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("name", choices=UPDATES)
    parser.add_argument("settings", nargs="*", help="of the first run, after experiment=classes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows-a-class", type=int)
    flags = parser.parse_intermixed_args()
    name, work, draw = flags.name, flags.work, random.Random(flags.seed)
    train, test = read(flags.data, name, "train"), read(flags.data, name, "test")
    unseen = draw.sample(sorted({row["group"] for row in train}), UNSEEN_GROUPS[name])
    train = [row for row in train if row["group"] not in unseen]

    for month, rows in enumerate(months(train, 1 + UPDATES[name], flags.rows_a_class, draw)):
        path, run, last = write(work / "month", rows), work / str(month), work / str(month - 1)
        first = ["run", "experiment=classes", f"benchmark.path={path}", f"seed={flags.seed}", f"out={run}"]
        command = ["update", str(last), str(path), "--out", str(run)] if month else [*first, *flags.settings]
        with contextlib.redirect_stdout(sys.stderr):
            if status := cli.main(command):
                sys.exit(status)
        for folder in [work / "month", last] if month else [work / "month"]:
            shutil.rmtree(folder)

    answers = list(perdure.load(run).predictions([row["input"] for row in test]))
    known = np.array([row["group"] not in unseen for row in test])
    marked = np.array(["unfamiliar" in answer for answer in answers])
    right = np.array([answer["prediction"] == row["label"] for answer, row in zip(answers, test, strict=True)])[known]
    probabilities = np.array([answer["probability"] for answer in answers])[known]
    gaps = np.bincount((probabilities * BINS).astype(int).clip(max=BINS - 1), probabilities - right)
    print(
        f"Never seen: {', '.join(unseen)}. Accuracy {right.mean():.3f}, ECE {np.abs(gaps).sum() / len(right):.3f}, "
        f"mean probability of wrong answers {probabilities[~right].mean():.2f}; "
        f"marked {marked[~known].mean():.3f} of the unseen rows and {marked[known].mean():.3f} of the others"
    )


if __name__ == "__main__":
    main()
