"""Running the checks one after another, and timing a larger model."""

import io
import logging
import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers

from perdure.distributed.hardware import Hardware
from perdure.selftest import inputs
from perdure.selftest.bench import Bench, input_overrides
from perdure.selftest.checks import CHECKS, CannotCheck
from perdure.system.errors import one_line
from perdure.system.version import VERSION

NAMES = (*CHECKS, "speed")
_STEPS, _BATCH, _PROMPT_WORDS = 20, 16, 125
_TIMED_MODELS = {"gpu": {"width": 1024, "layers": 8, "vocabulary": 32000}, "cpu": {"width": 128, "layers": 2}}


def run_checks(names: Sequence[str], show: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """Run the named checks, on a GPU if there is one. `show` is given each check's row when it has ended."""
    accelerator, rows = "gpu" if Hardware().wants_gpu() else "cpu", []
    report: dict[str, Any] = {"tokens_per_second": None}
    with tempfile.TemporaryDirectory(prefix="perdure-check-") as scratch, _private_cache(Path(scratch)):
        bench = Bench(Path(scratch), accelerator)
        checks: dict[str, Callable[[Bench], str]] = {**CHECKS, "speed": partial(_speed, report)}
        for name in names:
            rows.append({"name": name} | _outcome(checks[name], bench))
            show(rows[-1])
    gpus = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    return report | {
        "passed": all(row["status"] != "failed" for row in rows),
        "devices": gpus or ["cpu"],
        "versions": {"perdure": VERSION, "python": platform.python_version(), **versions},
        "checks": rows,
    }


def _outcome(check: Callable[[Bench], str], bench: Bench) -> dict[str, Any]:
    began, logger = time.monotonic(), logging.getLogger("perdure")
    level = logger.level
    logger.setLevel(logging.ERROR)  # the warnings are about made-up data
    try:
        with redirect_stderr(io.StringIO()):
            status, detail = "passed", check(bench)
    except CannotCheck as reason:
        status, detail = "skipped", str(reason)
    except Exception as error:  # the other checks must still be made
        status, detail = "failed", one_line(error)
    finally:
        logger.setLevel(level)
    return {"status": status, "seconds": round(time.monotonic() - began, 1), "detail": detail}


def _speed(report: dict[str, Any], bench: Bench) -> str:
    """Time a whole task's training, with its Fisher and one validation."""
    model = inputs.save_llama(bench.folder / "timed", **_TIMED_MODELS[bench.accelerator])
    tasks = inputs.write_text_tasks(bench.folder / "long", _STEPS * _BATCH, range(_PROMPT_WORDS, _PROMPT_WORDS + 1))
    dtype = "bfloat16" if bench.accelerator == "gpu" else "float32"
    sizes = (f"train.steps_per_task={_STEPS}", f"train.batch_size={_BATCH}", "benchmark.n_tasks=1", "method.every=10")
    result = bench.on_device(*input_overrides(model, tasks), *sizes, f"model.dtype={dtype}").result()
    tokens = _STEPS * _BATCH * (_PROMPT_WORDS + 2)  # a response has two words on average
    report["tokens_per_second"] = speed = round(tokens / result["seconds"]["train"])
    millions = result["parameters"]["total"] / 1e6
    return f"{speed:,} tokens per second with EWC++, on a Llama of {millions:.1f} M parameters in {dtype}"


@contextmanager
def _private_cache(scratch: Path) -> Iterator[None]:
    """Point the cache of `datasets` at `scratch`, so that the made-up rows do not stay in the user's."""
    in_process, for_children = datasets.config.HF_DATASETS_CACHE, os.environ.get("HF_DATASETS_CACHE")
    datasets.config.HF_DATASETS_CACHE = scratch / "cache"
    os.environ["HF_DATASETS_CACHE"] = str(scratch / "cache")
    try:
        yield
    finally:
        datasets.config.HF_DATASETS_CACHE = in_process
        os.environ["HF_DATASETS_CACHE"] = for_children or str(in_process)
