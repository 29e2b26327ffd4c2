"""Resident memory over 100,000 examples of online learning, and the peak of an entry-wise merge of large modules.

python benchmarks/memory.py
"""

import json
import random
import re
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits

import perdure
from perdure.distributed import memory
from perdure.online import OnlineLearner

SIDE, MODULES, ADAPTERS = 4096, 4, 8


def resident() -> float:
    return int(re.search(r"VmRSS:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


with tempfile.TemporaryDirectory() as scratch:
    folders = [Path(scratch, str(number)) for number in range(ADAPTERS)]
    for folder in folders:
        folder.mkdir()
        shapes = {"A": (8, SIDE), "B": (SIDE, 8)}
        factors = {
            f"{m}.lora_{name}.weight": torch.randn(shape) for m in range(MODULES) for name, shape in shapes.items()
        }
        save_file(factors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8}))
    perdure.merge(folders, "average", Path(scratch, "first"), rank=8)  # so that no import counts
    memory.forget_peak(torch.device("cpu"))
    before, began = resident(), time.perf_counter()
    perdure.merge(folders, "ties", Path(scratch, "ties"))
    extra, seconds = memory.peak_bytes() / 1e6 - before, time.perf_counter() - began
    print(
        f"ties, {ADAPTERS} adapters of {MODULES} modules of {SIDE**2 * 4 / 1e6:.0f} MB: {extra:.0f} MB, {seconds:.0f} s"
    )

    run = perdure.run(["benchmark.n_tasks=1", "growth=none", f"out={scratch}/run"])["folder"]
    (images, digits), draw = load_digits(return_X_y=True), random.Random(0)
    with OnlineLearner(run, ["train.batch_size=8", "online.queue=0"]) as learner:
        for number in range(1, 100_001):
            row = draw.randrange(len(digits))
            x = (images[row] / 16).tolist()
            learner.submit({"x": x, "label": int(digits[row]), "quality": draw.uniform(0.3, 1), "task": "perm2"})
            if number % 100 == 0:
                learner.predict([x], "perm2")
            if number in (2_000, 10_000, 50_000, 100_000):
                print(f"{number:,} examples: {resident():.1f} MB")
