"""Writes the small tasks of first_run.md as prompts and responses: `python results/first_run_tasks.py DIR OUT`."""

import gzip
import json
import random
import sys
from pathlib import Path

FOR_CHOOSING = {"banking": "clinc150/banking", "evalution": "generation/evalution", "sst2": "text_tasks/sst2"}


def read(folder: Path, split: str, seed: int | None = None) -> list[dict[str, str]]:
    with gzip.open(folder / f"{split}.jsonl.gz", "rt") as file:
        rows = [json.loads(line) for line in file]
    if seed is not None:
        random.Random(seed).shuffle(rows)
    return [row if "prompt" in row else {"prompt": row["text"], "response": row["label"]} for row in rows]


def write(folder: Path, **splits: list[dict[str, str]]) -> None:
    folder.mkdir(parents=True)
    for split, rows in splits.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(data: Path, out: Path) -> None:
    for name, source in FOR_CHOOSING.items():
        rows = read(data / source, "train", seed=100)
        for size in (170, 30):
            write(out / f"{name}{size}" / name, train=rows[:size], validation=rows[200:400], test=rows[400:404])
    rows = [row for row in read(data / "generation/gsm8k", "train") if len(row["response"]) < 220]
    write(out / "gsm44/gsm", train=rows[:44], validation=rows[100:140], test=rows[140:142])
    for name in ("travel", "kitchen_and_dining"):
        train, test = (read(data / "clinc150" / name, split, seed=0) for split in ("train", "test"))
        write(out / "check" / name, train=train[:170], test=test[:150])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
