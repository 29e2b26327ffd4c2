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
from perdure.configuration.quoting import literal
from perdure.errors import RunError
from perdure.extending import Context
from perdure.methods.ewc_pp import EWCPlusPlus
from perdure.selftest import inputs
from perdure.storage.folder import RunFolder
from perdure.training import tensor_tree
from perdure.training.checkpoints import Checkpoints

_SECONDS_A_COMMAND = 600
# Plain SGD, observed labels and no dropout, so that two devices differ by rounding alone.
_SETTINGS = (
    *("benchmark=files", "model=hf", "growth=none", "method=ewc_pp", "method.strength=1", "method.labels=observed"),
    *("method.every=2", "optimizer=sgd", "optimizer.lr=0.1", "train.steps_per_task=12", "train.batch_size=8"),
    *("train.eval_batch_size=4", "evaluation.predictions=true"),
)


@dataclass
class Run:
    path: Path

    def result(self) -> dict[str, Any]:
        return RunFolder(self.path).read_result() or {}

    def checkpoint(self) -> dict[str, Any]:
        return tensor_tree.read(Checkpoints(RunFolder(self.path).checkpoints).latest)

    def weights(self) -> dict[str, Tensor]:
        """Those that have trained, less LoRA's A, whose random start would hide a difference."""
        return {name: tensor for name, tensor in self.checkpoint()["weights"].items() if not name.endswith("lora_A")}

    def answers(self) -> list[str]:
        files = sorted(RunFolder(self.path).task_predictions.glob("*/*.jsonl"))
        return [json.loads(line)["prediction"] for file in files for line in file.read_text().splitlines()]


class Bench:
    """`accelerator` is "gpu" or "cpu"."""

    def __init__(self, folder: Path, accelerator: str) -> None:
        self.folder, self.accelerator = folder, accelerator
        self._usual = given(inputs.save_llama(folder / "llama"), inputs.write_text_tasks(folder / "texts"))
        self._runs: dict[tuple[str, ...], Run] = {}
        self._numbers = count()

    def on_device(self, *overrides: str) -> Run:
        return self._run("device", f"trainer.accelerator={self.accelerator}", *overrides)

    def on_cpu(self, *overrides: str) -> Run:
        return self._run("reference", "trainer.accelerator=cpu", *overrides)

    def _run(self, role: str, *overrides: str) -> Run:
        """Each is made once."""
        if (role, *overrides) not in self._runs:
            out = self.new_folder()
            _api.run(self.overrides(out, *overrides))
            self._runs[role, *overrides] = Run(out)
        return self._runs[role, *overrides]

    def by_command(self, *overrides: str) -> Path:
        """On the device, in new processes."""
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


def given(model: Path, tasks: Path) -> list[str]:
    return [f"model.name={literal(str(model))}", f"benchmark.path={literal(str(tasks))}"]


def relative_error(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """‖found − expected‖ / ‖expected‖, over all tensors together."""
    ours, theirs = (torch.cat([own[name].double().flatten() for name in expected]) for own in (found, expected))
    return float((ours - theirs).norm() / theirs.norm())


@dataclass(eq=False)
class SignalledEWC(EWCPlusPlus):
    """Has its run told to stop, in the middle of the second task."""

    def after_step(self, context: Context) -> None:
        super().after_step(context)
        if (context.task_index, context.task_step) == (1, 5):
            signal.raise_signal(signal.SIGTERM)
