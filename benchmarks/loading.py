"""Time and peak memory to load one task, at 100,000 and at 1,000,000 rows.

    python benchmarks/loading.py [--format csv|jsonl]

Loading is all that comes before the first step: reading, checking, splitting, fingerprinting and tokenising,
and building MiniLM. Each size runs in a fresh process, first with an empty cache and then with a full one.
Imports are not timed, but count towards memory.
"""

import argparse
import csv
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = "how do i move money from my savings to checking what is the weather in paris set an alarm for six".split()  # noqa: SIM905


def write_task(folder: Path, rows: int, kind: str) -> None:
    draw = random.Random(0)
    folder.mkdir(parents=True)
    for split, count in (("train", rows), ("test", 1000)):
        records = (
            {"text": " ".join(draw.choices(WORDS, k=draw.randint(10, 30))), "label": i % 20} for i in range(count)
        )
        with (folder / f"{split}.{kind}").open("w", newline="") as file:
            if kind == "jsonl":
                file.writelines(json.dumps(record) + "\n" for record in records)
            else:
                writer = csv.DictWriter(file, ["text", "label"])
                writer.writeheader()
                writer.writerows(records)


def load(folder: str) -> None:
    import datasets  # noqa: F401
    import transformers.models.bert.modeling_bert  # noqa: F401

    from perdure.building import components
    from perdure.building.config import parse
    from perdure.configuration.loader import Loader
    from perdure.configuration.settings import resolve

    config = parse(resolve(Loader().compose(["benchmark=files", f"benchmark.path='{folder}'"])))
    began = time.perf_counter()
    components.build(config, components.load_tasks(config))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"{time.perf_counter() - began:6.1f} s  {peak:6.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=["csv", "jsonl"], default="csv")
    parser.add_argument("--load", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.load:
        load(flags.load)
        return
    for rows in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            write_task(Path(scratch, "tasks", "task"), rows, flags.format)
            environment = os.environ | {"HF_DATASETS_CACHE": f"{scratch}/cache"}
            for cache in ("cold", "warm"):
                print(f"{rows:>9,} rows, {cache} cache: ", end="", flush=True)
                subprocess.run([sys.executable, __file__, "--load", f"{scratch}/tasks"], env=environment, check=True)


if __name__ == "__main__":
    main()
