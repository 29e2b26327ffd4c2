"""Everything that a run tells the outside: its record, events, progress, adapters and report."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from perdure import heartbeat
from perdure.errors import one_line
from perdure.experiment import adapter_folder
from perdure.experiment.config import RunConfig
from perdure.experiment.parts import Parts
from perdure.experiment.progress import Display
from perdure.results.events import EventLog
from perdure.results.files import write_atomically
from perdure.results.folder import RunFolder
from perdure.results.metrics import Score, mean_of_all
from perdure.results.record import Record
from perdure.results.report.writing import run_report
from perdure.results.text import metric_words, number
from perdure.training import memory, ranks
from perdure.training.module import TaskModule
from perdure.training.protocol import Learner
from perdure.training.validation import ValidationListener

log = logging.getLogger(__name__)


class Recorder(ValidationListener):
    """Every rank keeps the same record; only the first writes or prints."""

    def __init__(
        self, config: RunConfig, parts: Parts, module: TaskModule, record: Record, started: float, warnings: list[str]
    ) -> None:
        """`warnings` is the list that gains those of this process."""
        self.record, self._warnings = record, warnings
        self.writes = ranks.rank() == 0
        self.display = Display(silent=not self.writes)
        self._config, self._parts, self._module = config, parts, module
        #: For each task, the steps of those before it. The last entry is all of them.
        self._steps_before = [0, *accumulate(module.budget_for([task]) for task in parts.sequence.tasks)]
        self._clock, self._cpu_clock = started, time.process_time()
        self._activity: str | None = None

    def open(self, folder: RunFolder, event_bytes: int) -> None:
        self.folder = folder
        self.events = EventLog(folder.events if self.writes else None, event_bytes)
        self._module.on_logged = lambda name, number: self.event("log", name=name, value=number)

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        self.tick()
        outer, self._activity = self._activity, activity
        try:
            yield
        finally:
            self.tick()
            self._activity = outer

    def tick(self) -> None:
        """Bring the record's seconds and warnings up to date."""
        self.record.warnings = list(dict.fromkeys([*self.record.warnings, *self._warnings]))
        elapsed, self._clock = time.monotonic() - self._clock, time.monotonic()
        for name in filter(None, ("total", self._activity)):
            self.record.seconds[name] += elapsed
        used, self._cpu_clock = time.process_time() - self._cpu_clock, time.process_time()
        if self._activity == "train":
            self.record.cost["train_cpu_seconds"] += used

    def event(self, kind: str, /, **fields: Any) -> None:
        self.events.write(kind, **({"task": self._module.task_name, "step": self.record.step} | fields))

    def on_step_end(self, trainer: Trainer, learner: Learner) -> None:
        module, verdict = self._module, learner.step.verdict
        assert verdict is not None, "every guard leaves one"
        self.record.steps["skipped" if verdict.skipped else "taken"] += 1
        self.record.steps["clipped"] += verdict.clipped
        loss, _ = learner.step.task_loss
        fields = {"loss": loss, **learner.step.mean_terms, "lr": module.lr, "grad_norm": verdict.grad_norm}
        if verdict.skipped:
            self.event("skip", **fields, reason=verdict.skipped)
        else:
            self.event("step", **fields, clipped=verdict.clipped)

        before = self._steps_before[module.stage.tasks.start]
        after = self._steps_before[-1] - self._steps_before[module.stage.tasks.stop]
        where = f"{self.title()}  step {module.cursor.step}"
        if module.settings.open_ended:
            self.display.step(where, loss, module.lr, module.cursor.step, None)
        else:
            total = before + module.budget + after
            self.display.step(f"{where}/{module.budget}", loss, module.lr, before + module.cursor.step, total)

    def on_validation_loss(self, trainer: Trainer, loss: float, steps_left: float) -> None:
        self.event("validation", loss=loss)

    def title(self) -> str:
        stage = self._module.stage
        return stage.name if len(stage.tasks) > 1 else f"task {stage.tasks.stop}/{len(self.record.tasks)} {stage.name}"

    def check_up(self, test: list[Score], validation: list[Score]) -> None:
        """The scores of the earlier tasks, part of the way through this one."""
        self.record.note_worst(test, validation)
        self.event("checkup", test=test, validation=validation)

    def finish_stage(self, test: list[Score], validation: list[Score]) -> None:
        record, tasks = self.record, self._module.stage.tasks
        for scores, row in ((record.test, test), (record.validation, validation)):
            scores.matrix += [[None] * len(row) for _ in range(len(scores.matrix), tasks[-1])]
            scores.matrix.append(row)
        if self._config.evaluation.every_n_steps:
            record.note_worst(test[: tasks.stop], validation[: tasks.stop])
        self.event("scores", test=test, validation=validation)
        own = mean_of_all([test[index] for index in tasks])
        metric = metric_words([record.task_metrics[index] for index in tasks])
        self.display.say(f"{self.title()}  done: test {metric} {number(own)}")

    def count_state(self, state_bytes: int, stored_examples: int) -> None:
        self.record.cost |= {"state_bytes": state_bytes, "stored_examples": stored_examples}

    def count_memory(self) -> None:
        """The peak of the rank that needed most. Every rank must ask."""
        peaks = ranks.largest([memory.peak_bytes(), memory.peak_gpu_bytes(self._module.device)])
        for name, peak in zip(("peak_memory_bytes", "peak_gpu_memory_bytes"), peaks, strict=True):
            self.record.cost[name] = max(self.record.cost[name], int(peak))

    def count_parameters(self) -> None:
        network = self._parts.network
        total = sum(parameter.numel() for parameter in network.parameters())
        trained = total - sum(p.numel() for p in network.backbone.parameters() if not p.requires_grad)
        self.record.parameters = {"trainable": trained, "total": total, "ratio": trained / total}

    def publish(self, status: str, error: str | None = None) -> dict[str, Any]:
        self.tick()
        result = self.record.result(status, error)
        if self.writes:
            self.events.flush()
            if status != "running":
                self._write_report(result)
            self.folder.write_result(result)  # last: a run that says "finished" has all of its files
        return result

    def _write_report(self, result: dict[str, Any]) -> None:
        try:
            with heartbeat.while_busy():
                page = run_report(self.folder, result)
        except Exception as error:  # a picture must not stand between a run and its result
            log.warning("report.html could not be drawn: %s", one_line(error))
        else:
            write_atomically(self.folder.report, page)

    def save_adapter(self, path: Path) -> None:
        """With the weights that the method scores the newest task with, which need not be those that train."""
        method, begun = self._config.method, self._module.stage.tasks.stop
        with method.serving(self._module, self.record.tasks[begun - 1]):
            if self.writes:
                adapter_folder.save(path, self._parts, begun, method)
