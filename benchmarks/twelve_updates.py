"""CLINC150 in twelve updates, against one run on all of its rows: accuracy, CPU time and the size of the folder.

    python benchmarks/twelve_updates.py DATA WORK [--seed 0] [--only updates|at_once] [KEY=VALUE ...]

DATA holds clinc150/, and WORK is an empty folder. The first run has 30 intents, and each update brings 10 more with
60 rows each, and about 500 further rows of the intents so far. Each file and each model is deleted once the next
model exists. The commands run in this process, so that their times leave out the imports, which are the same for all.
"""

import argparse
import contextlib
import csv
import gzip
import json
import random
import shutil
import sys
import time
from pathlib import Path

import perdure
from perdure import cli

UPDATES, FIRST_INTENTS, NEW_INTENTS, ROWS_AT_ARRIVAL, OLD_ROWS = 12, 30, 10, 60, 500
Row = tuple[str, str]


def read(data: Path, split: str) -> list[Row]:
    files = sorted(data.glob(f"clinc150/*/{split}.jsonl.gz"))
    rows = [json.loads(line) for file in files for line in gzip.decompress(file.read_bytes()).splitlines()]
    return [(row["text"], row["label"]) for row in rows]


def write(path: Path, rows: list[Row]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


def months(rows: list[Row], draw: random.Random) -> list[list[Row]]:
    """Every row is in exactly one of them."""
    by_intent: dict[str, list[Row]] = {}
    for row in draw.sample(rows, len(rows)):
        by_intent.setdefault(row[1], []).append(row)
    intents, found, waiting = list(by_intent.values()), [], []
    for month in range(UPDATES + 1):
        count = NEW_INTENTS if month else FIRST_INTENTS
        arrived, intents = intents[:count], intents[count:]
        waiting += [row for own in arrived for row in own[ROWS_AT_ARRIVAL:]]
        draw.shuffle(waiting)
        taken = len(waiting) if month == UPDATES else OLD_ROWS if month else 0
        found.append([row for own in arrived for row in own[:ROWS_AT_ARRIVAL]] + waiting[:taken])
        del waiting[:taken]
    return found


def timed(*arguments: object) -> float:
    began = time.process_time()
    with contextlib.redirect_stdout(sys.stderr):
        if status := cli.main(list(map(str, arguments))):
            sys.exit(status)
    return time.process_time() - began


def accuracy(run: Path, rows: list[Row]) -> float:
    predicted = perdure.load(run).predict([text for text, _ in rows])
    return sum(found == label for found, (_, label) in zip(predicted, rows, strict=True)) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("settings", nargs="*", default=["experiment=classes"], help="of the first run")
    parser.add_argument("--each", action="append", default=[], metavar="KEY=VALUE", help="a setting of each update")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["updates", "at_once"])
    flags = parser.parse_intermixed_args()
    work, settings, test = flags.work, [*flags.settings, f"seed={flags.seed}"], read(flags.data, "test")

    if flags.only != "at_once":
        print("| Month | Rows | Labels so far | CPU seconds | Folder, MB |")
        labels: set[str] = set()
        for month, rows in enumerate(months(read(flags.data, "train"), random.Random(flags.seed))):
            file, model, last = write(work / "rows.csv", rows), work / str(month), work / str(month - 1)
            if month:
                seconds = timed("update", last, file, "--out", model, *flags.each)
                shutil.rmtree(last)
            else:
                seconds = timed("run", *settings, f"benchmark.path={file}", f"out={model}")
            file.unlink()
            labels |= {label for _, label in rows}
            size = sum(path.stat().st_size for path in model.rglob("*") if path.is_file())
            print(f"| {month} | {len(rows):,} | {len(labels)} | {seconds:.1f} | {size / 1e6:.1f} |", flush=True)
        print(f"Test accuracy after the last update: {accuracy(model, test):.4f}", flush=True)

    if flags.only != "updates":
        for split in ("train", "validation", "test"):
            write(work / "all" / f"{split}.csv", read(flags.data, split))
        model = work / "at_once"
        seconds = timed("run", *settings, "benchmark.n_tasks=1", f"benchmark.path={work / 'all'}", f"out={model}")
        score = json.loads((model / "result.json").read_text())["matrix"][-1][-1]
        print(f"Test accuracy of one run on all rows: {score:.4f}, in {seconds:.0f} CPU seconds")


if __name__ == "__main__":
    main()
