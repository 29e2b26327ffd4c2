"""How long `perdure compare` takes on 1,000 runs, and how large the report of a million steps is.

python benchmarks/reports.py
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import perdure
from perdure.storage.folder import RunFolder


def timed(*arguments: object) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "perdure", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


with tempfile.TemporaryDirectory() as scratch:
    real = RunFolder(Path(scratch, "real"))
    result = perdure.run(["train.steps_per_task=5", f"out={real.path}"])
    config, draw = real.read_config(), random.Random(0)
    for number in range(1000):
        copy, seed = RunFolder(Path(scratch, "many", str(number))), number % 5
        config |= {"seed": seed, "benchmark": config["benchmark"] | {"seed": seed}}
        copy.write_config(config | {"method": config["method"] | {"strength": number // 5}})
        copy.write_result(result | {"seed": seed, "metrics": result["metrics"] | {"average": draw.random()}})
    times = [timed("compare", Path(scratch, "many")) for _ in range(5)]
    print(f"1,000 runs in 200 settings: median {statistics.median(times):.1f} s, slowest of five {max(times):.1f} s")

    with real.events.open("w") as log:
        for step in range(1, 10**6 + 1):
            values = {name: draw.random() for name in ("loss", "penalty", "lr", "grad_norm")}
            log.write(json.dumps({"event": "step", "task": "perm1", "step": step, **values, "clipped": False}) + "\n")
    seconds = timed("compare", real.path, "--html", real.report)
    print(f"1,000,000 steps: a report of {real.report.stat().st_size / 1e6:.1f} MB in {seconds:.0f} s")
