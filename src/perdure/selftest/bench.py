"""Making the checks' runs, and measuring how far two of them differ."""

import json
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from perdure import _api
from perdure.checkpointing import tensor_tree
from perdure.checkpointing.checkpoints import Checkpoints
from perdure.configuration.quoting import literal
from perdure.extending import Context, Term
from perdure.methods.ewc_pp import EWCPlusPlus
from perdure.selftest import inputs
from perdure.storage.folder import RunFolder
from perdure.system.errors import RunError

_SECONDS_A_COMMAND = 600
_STORAGE_ROUNDING = 3e-7  # how far a few steps in float32 may move a tensor, relative to its norm, by rounding it
# Plain SGD, observed labels and no dropout, so that two devices differ by rounding alone.
_SETTINGS = (
    *("benchmark=files", "model=hf", "growth=none", "method=ewc_pp", "method.strength=1", "method.labels=observed"),
    *("method.every=2", "optimizer=sgd", "optimizer.lr=0.1", "train.steps_per_task=8", "train.batch_size=8"),
    *("train.eval_batch_size=4", "evaluation.predictions=true", "evaluation.future_tasks=false"),
)


@dataclass
class CheckRun:
    path: Path

    def result(self) -> dict[str, Any]:
        return RunFolder(self.path).read_result() or {}

    def checkpoint(self) -> dict[str, Any]:
        return tensor_tree.read(Checkpoints(RunFolder(self.path).checkpoints).latest)

    def weights(self) -> dict[str, Tensor]:
        return self.checkpoint()["weights"]

    def answers(self) -> list[str]:
        files = sorted(RunFolder(self.path).task_predictions.glob("*/*.jsonl"))
        return [json.loads(line)["prediction"] for file in files for line in file.read_text().splitlines()]


class Bench:
    """Makes the checks' runs in `folder`. `accelerator` is "gpu" or "cpu"."""

    def __init__(self, folder: Path, accelerator: str) -> None:
        self.folder, self.accelerator = folder, accelerator
        self.device = "cuda" if accelerator == "gpu" else "cpu"
        self.llama = inputs.save_llama(folder / "llama", query_groups=2)
        self._usual = input_overrides(self.llama, inputs.write_text_tasks(folder / "texts"))
        self._runs: dict[tuple[str, ...], CheckRun] = {}
        self._numbers = count()

    def on_device(self, *overrides: str) -> CheckRun:
        return self._run("device", f"trainer.accelerator={self.accelerator}", *overrides)

    def on_cpu(self, *overrides: str) -> CheckRun:
        """The reference run. Its rows are padded, and it notes the weights that it starts from."""
        return self._run("reference", "trainer.accelerator=cpu", "train.pack=false", as_method(ObservedEWC), *overrides)

    def _run(self, role: str, *overrides: str) -> CheckRun:
        """Make a run, or return the earlier one with the same role and overrides."""
        if (role, *overrides) not in self._runs:
            out = self.new_folder()
            _api.run(self.overrides(out, *overrides))
            self._runs[role, *overrides] = CheckRun(out)
        return self._runs[role, *overrides]

    def by_command(self, *overrides: str) -> Path:
        """Run `perdure run` on the device, in new processes. Returns its folder."""
        out = self.new_folder()
        arguments = self.overrides(out, f"trainer.accelerator={self.accelerator}", *overrides)
        command = [sys.executable, "-m", "perdure", "run", *arguments]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            try:
                _, said = process.communicate(timeout=_SECONDS_A_COMMAND)
            except subprocess.TimeoutExpired:
                process.kill()
                raise RunError(f"It had not ended after {_SECONDS_A_COMMAND} s.") from None
        if process.returncode:
            raise RunError(said.strip().rpartition("Error: ")[2])
        return out

    def new_folder(self) -> Path:
        return self.folder / f"run-{next(self._numbers)}"

    def overrides(self, out: Path, *overrides: str) -> list[str]:
        lines = [*_SETTINGS, *self._usual, f"out={literal(str(out))}", *overrides]
        return list({line.partition("=")[0]: line for line in lines}.values())


def input_overrides(model: Path, tasks: Path) -> list[str]:
    return [f"model.name={literal(str(model))}", f"benchmark.path={literal(str(tasks))}"]


def as_method(kind: type) -> str:
    return f"method._target_={kind.__module__}.{kind.__name__}"


def error_of_changes(run: CheckRun, reference: CheckRun) -> tuple[float, str]:
    """The largest ‖change − reference's change‖ / ‖reference's change‖ of any trained tensor, and that tensor's name.

    Training changes most tensors by a tiny part of their norm, so the weights themselves would be close even if a
    tensor had not trained at all. Here that gives an error of 1, also if the reference has not trained it either.
    """
    found, stored, errors = run.weights(), reference.checkpoint(), []
    for name, start in stored["method"]["start"].items():
        expected = stored["weights"][name].double()
        change, rounding = (expected - start).norm(), _STORAGE_ROUNDING * expected.norm()
        if name not in found or not min(change, (found[name] - start).norm()) > 10 * rounding:
            return 1.0, name
        beyond_rounding = ((found[name] - expected).norm() - rounding).clamp(min=0).nan_to_num(torch.inf)
        errors.append((float(beyond_rounding / change), name))
    return max(errors)


def relative_error(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """‖found − expected‖ / ‖expected‖, over all tensors together."""
    ours, theirs = (torch.cat([own[name].double().flatten() for name in expected]) for own in (found, expected))
    return float((ours - theirs).norm() / theirs.norm())


@dataclass(eq=False)
class ObservedEWC(EWCPlusPlus):
    """Keeps each parameter that trains as it was before its first step, or its first since it grew."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._start: dict[str, Tensor] = {}

    def loss_terms(self, context: Context, batch: object) -> dict[str, Term]:
        for name, parameter in context.network.named_parameters():
            if parameter.requires_grad and (name not in self._start or self._start[name].shape != parameter.shape):
                self._start[name] = parameter.detach().clone()
        return super().loss_terms(context, batch)

    def state_dict(self) -> dict[str, object]:
        return super().state_dict() | {"start": self._start}


@dataclass(eq=False)
class SignalledEWC(EWCPlusPlus):
    """EWC++ that sends its own run SIGTERM in the middle of the second task."""

    def after_step(self, context: Context) -> None:
        super().after_step(context)
        if (context.task_index, context.task_step) == (1, 5):
            signal.raise_signal(signal.SIGTERM)
