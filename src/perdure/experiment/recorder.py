"""Everything that a run tells the outside: its record, events, progress, adapters and report."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from perdure.experiment import adapter_folder
from perdure.experiment.config import RunConfig
from perdure.experiment.parts import Parts
from perdure.experiment.progress import Display
from perdure.results import report
from perdure.results.events import EventLog
from perdure.results.files import write_atomically
from perdure.results.folder import RunFolder
from perdure.results.record import Record
from perdure.training import ranks
from perdure.training.module import TaskModule
from perdure.training.protocol import Learner
from perdure.training.validation import ValidationListener


class Recorder(ValidationListener):
    """Every rank keeps the same record; only the first writes or prints."""

    def __init__(self, config: RunConfig, parts: Parts, module: TaskModule, record: Record, started: float) -> None:
        self.record = record
        self.writes = ranks.rank() == 0
        self.display = Display(silent=not self.writes)
        self._config, self._parts, self._module = config, parts, module
        self._budgets = [module.budget_for(task) for task in parts.sequence.tasks]
        self._clock = started
        self._activity: str | None = None

    def open(self, folder: RunFolder, event_bytes: int) -> None:
        self.folder = folder
        self.events = EventLog(folder.events if self.writes else None, event_bytes)

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        self.tick()
        self._activity = activity
        try:
            yield
        finally:
            self.tick()
            self._activity = None

    def tick(self) -> None:
        """Bring the record's seconds up to date."""
        elapsed, self._clock = time.monotonic() - self._clock, time.monotonic()
        for name in filter(None, ("total", self._activity)):
            self.record.seconds[name] += elapsed

    def event(self, kind: str, /, **fields: Any) -> None:
        self.events.write(kind, **({"task": self._module.task_name, "step": self.record.step} | fields))

    def on_step_end(self, trainer: Trainer, learner: Learner) -> None:
        module, verdict = self._module, learner.step.verdict
        assert verdict is not None, "every guard leaves one"
        self.record.steps["skipped" if verdict.skipped else "taken"] += 1
        self.record.steps["clipped"] += verdict.clipped
        loss, _ = learner.step.task_loss
        terms = {name: float(term) for name, term in learner.step.terms.items()}
        fields = {"loss": loss, **terms, "lr": module.lr, "grad_norm": verdict.grad_norm}
        if verdict.skipped:
            self.event("skip", **fields, reason=verdict.skipped)
        else:
            self.event("step", **fields, clipped=verdict.clipped)

        index = self.record.tasks.index(module.task_name)
        where = f"{self.task_title(index)}  step {module.cursor.step}/{module.budget}"
        self.display.step(where, loss, module.lr, sum(self._budgets[:index]) + module.cursor.step, sum(self._budgets))

    def on_validation_loss(self, trainer: Trainer, loss: float, steps_left: float) -> None:
        self.event("validation", loss=loss)

    def task_title(self, index: int) -> str:
        return f"task {index + 1}/{len(self.record.tasks)} {self.record.tasks[index]}"

    def count_parameters(self) -> None:
        sizes = {name: parameter.numel() for name, parameter in self._parts.network.named_parameters()}
        total = sum(sizes.values())
        trained = sum(size for name, size in sizes.items() if name not in self._parts.frozen_base)
        self.record.parameters = {"trainable": trained, "total": total, "ratio": trained / total}

    def publish(self, status: str, error: str | None = None) -> dict[str, Any]:
        self.tick()
        result = self.record.result(status, error)
        if self.writes:
            self.events.flush()
            choices = self._config.choices
            title = f"{choices.get('method', 'perdure')} on {choices.get('benchmark', 'tasks')}"
            write_atomically(self.folder.report, report.render(result, title))
            self.folder.write_result(result)  # last: a run that says "finished" has all of its files
        return result

    def save_adapter(self, path: Path) -> None:
        if self.writes:
            begun = self.record.tasks.index(self._module.task_name) + 1
            adapter_folder.save(path, self._parts, begun, self._config.method.artifacts())
