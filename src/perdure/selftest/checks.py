"""The checks. Each gives what it found, or raises."""

import importlib.util
import json
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from perdure import _api
from perdure.errors import Interrupted, RunError
from perdure.fisher.covariance import Covariance
from perdure.selftest import inputs
from perdure.selftest.bench import Bench, Run, SignalledEWC, given, relative_error
from perdure.storage.folder import RunFolder

# Relative. Rounding in float32 and in bfloat16 stays far below these, and a wrong kernel does not.
_FLOAT32, _BFLOAT16 = 1e-3, 0.15
# No improvement is ever large enough, so it grows at the second validation.
_PLATEAU = (
    "train.validate_every=3",
    "growth.min_delta=1e9",
    "growth.patience=1",
    "growth.max_events=1",
    "growth.min_steps_left=1",
    "growth.trial=false",
)


class Skipped(Exception):
    """This machine lacks what the check needs."""


def _within(what: str, error: float, limit: float, reference: str = "the CPU's") -> str:
    found = f"{what} within {error:.0e} of {reference}" if error else f"{what} equal to {reference}"
    if not error <= limit:
        raise RunError(f"{what} differ from {reference} by {error:.1e}, and may by {limit:g}")
    return found


def _same_weights(bench: Bench, *overrides: str) -> str:
    ours, theirs = bench.on_device(*overrides), bench.on_cpu(*overrides)
    return _within("weights", relative_error(ours.weights(), theirs.weights()), _FLOAT32)


def training(bench: Bench) -> str:
    events = map(json.loads, RunFolder(bench.on_device().path).events.read_text().splitlines())
    losses = [event["loss"] for event in events if event["event"] == "step" and event["task"] == "first"]
    if not losses[-1] < 0.9 * losses[0]:
        raise RunError(f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
    return _same_weights(bench)


def fisher(bench: Bench) -> str:
    def matrices(run: Run) -> dict[str, Tensor]:
        """Whole, as an eigenvector's sign differs between devices."""
        stored = run.checkpoint()["method"]["terms"][0]["fisher"]
        names = [name.removesuffix("_root") for name in stored if name.endswith("_root")]
        factors = {name: Covariance(stored[f"{name}_root"], stored[f"{name}_rest"]) for name in names}
        return {name: factor.quadratic(torch.eye(len(factor.rest))) for name, factor in factors.items()}

    ours, theirs = matrices(bench.on_device()), matrices(bench.on_cpu())
    error = max(relative_error(ours, {name: matrix}) for name, matrix in theirs.items())
    return _within("Kronecker factors", error, 10 * _FLOAT32)


def growth(kind: str, bench: Bench) -> str:
    overrides = (f"growth={kind}", *_PLATEAU)
    changes = [event["output_change"] for event in bench.on_device(*overrides).result()["growth"]]
    if not changes or max(changes) > _FLOAT32:
        raise RunError(f"growing changed the outputs by {max(changes):.1e}" if changes else "it did not grow")
    return _same_weights(bench, *overrides)


def resuming(bench: Bench) -> str:
    """With dropout and sampled labels, which draw on the device's generator."""
    random = ("adapter.dropout=0.1", "method.labels=sampled", f"trainer.accelerator={bench.accelerator}")
    out, target = bench.new_folder(), f"{SignalledEWC.__module__}.{SignalledEWC.__name__}"
    try:
        _api.run(bench.overrides(out, *random, f"method._target_={target}"))
    except Interrupted:
        _api.resume(out)
    else:
        raise RunError("it did not stop on SIGTERM")
    error = relative_error(Run(out).weights(), bench.on_device(*random).weights())
    return _within("weights", error, 0, "an unbroken run's")


def generation(bench: Bench) -> str:
    ours, theirs = bench.on_device().answers(), bench.on_cpu().answers()
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    found = f"{same} of {len(theirs)} answers equal to the CPU's"
    if same < 0.9 * len(theirs):  # rounding may decide between two tokens that are nearly tied
        raise RunError(found)
    return found


def images(bench: Bench) -> str:
    """All of DINOv2 trains, under deterministic kernels."""
    model, tasks = inputs.save_dinov2(bench.folder / "dinov2"), inputs.write_image_tasks(bench.folder / "images")
    return _same_weights(bench, *given(model, tasks), "adapter=none", "method.space=factors", "optimizer.lr=0.002")


def bfloat16(bench: Bench) -> str:
    error = relative_error(bench.on_device("model.dtype=bfloat16").weights(), bench.on_cpu().weights())
    return _within("weights", error, _BFLOAT16, "the CPU's in float32")


def quantising(kind: str, bench: Bench) -> str:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise Skipped("needs bitsandbytes: pip install 'perdure[quantize]'")
    return _same_weights(bench, f"model.quantize={kind}")


def two_jobs(bench: Bench) -> str:
    launcher = ("hydra.launcher.devices=1", "hydra.launcher.jobs_per_device=2", "hydra.sweeper.share=false")
    sweep = bench.by_command("--multirun", "method.strength=1,2", *launcher)
    first = Run(min(sweep.glob("000*")))
    return _within("weights", relative_error(first.weights(), bench.on_cpu().weights()), _FLOAT32)


def two_ranks(strategy: str, bench: Bench) -> str:
    if bench.accelerator == "gpu" and torch.cuda.device_count() < 2:
        raise Skipped("needs two GPUs")
    run = Run(bench.by_command("trainer.devices=2", f"trainer.strategy={strategy}"))
    return _within("weights", relative_error(run.weights(), bench.on_cpu().weights()), _FLOAT32, "one CPU process's")


CHECKS: dict[str, Callable[[Bench], str]] = {
    "training": training,
    "fisher": fisher,
    "rank growth": partial(growth, "rank"),
    "depth growth": partial(growth, "depth"),
    "resuming": resuming,
    "generation": generation,
    "images": images,
    "bf16": bfloat16,
    "nf4": partial(quantising, "nf4"),
    "int8": partial(quantising, "int8"),
    "two jobs": two_jobs,
    "ddp": partial(two_ranks, "ddp"),
    "fsdp": partial(two_ranks, "fsdp"),
}
