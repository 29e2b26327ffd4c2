"""The task loop: for each task, fit (grow, fit again…), consolidate, score all tasks, record."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from lightning.pytorch import Trainer

from perdure import heartbeat
from perdure.errors import Interrupted, RunError, one_line
from perdure.experiment import scores
from perdure.experiment.advice import PenaltyWatch
from perdure.experiment.config import RunConfig
from perdure.experiment.growing import grow
from perdure.experiment.parts import Parts
from perdure.experiment.run_state import RunState
from perdure.experiment.sharing import Sharing
from perdure.experiment.telemetry import Telemetry
from perdure.fisher.signals import evaluation_mode
from perdure.processes import StopRequest
from perdure.results.folder import RunFolder, resume_command
from perdure.results.metrics import Score
from perdure.results.record import Record
from perdure.seeding import reseed
from perdure.tasks.sequence import TaskView
from perdure.training import ranks, state
from perdure.training.checkpoints import Checkpoints
from perdure.training.frozen_prefix import remember_prefix
from perdure.training.guard import TooManySkips
from perdure.training.module import Cursor
from perdure.training.protocol import InOrder
from perdure.training.tensor_tree import size_in_bytes
from perdure.training.validation import Validator
from perdure.warning_log import warn


class TaskLoop(RunState):
    def __init__(
        self, config: RunConfig, parts: Parts, record: Record, device: torch.device, started: float, warnings: list[str]
    ) -> None:
        super().__init__(config, parts, record, device, started, warnings)
        self._stop = StopRequest()
        self._saved_best: dict[str, Any] | None = None
        if config.train.cache_prefix and config.method.is_shipped() and not config.growth.reshapes:
            remember_prefix(self.sequence, self.module.scorer, config.method.without_dropout)

    def run(self, folder: RunFolder, sharing: Sharing) -> dict[str, Any]:
        self._folder, self._checkpoints, self._sharing = folder, Checkpoints(folder.checkpoints), sharing
        self._saved_at = time.monotonic()
        self.recorder.open(folder, self._event_bytes)
        with ExitStack() as tracked:
            try:
                with self._stop.listening(), self.recorder.display.open():
                    self.recorder.publish("running")
                    if self.recorder.writes:
                        tracked.enter_context(self.config.tracker.following(folder.path))
                    self._run_tasks()
            except BaseException as error:
                stopped = isinstance(error, KeyboardInterrupt)
                with suppress(RunError):  # the disk may be what failed
                    self.recorder.publish("interrupted" if stopped else "failed", None if stopped else one_line(error))
                raise
            return self.recorder.publish("finished")

    def _run_tasks(self) -> None:
        record = self.recorder.record
        if not record.test.untrained:
            base = self.parts.base_fingerprint
            untrained = ranks.from_first(self._sharing.untrained(base)) or self._score_all(begun=0)
            record.test.untrained, record.validation.untrained = untrained
            self._sharing.offer_start(base, list(untrained))
        while self.index < len(self.sequence.tasks):
            if self.phase == "waiting":
                self._begin_task()
            if self.phase == "training":
                with self.recorder.timing("train"):
                    self._train_task()
                    self._consolidate()
            self._record_task()
            self._sharing.offer_first_task()

    def _begin_task(self) -> None:
        config = self.config
        stage = self._set_stage(Cursor())
        reseed(config.seed, "task start", stage.name)
        config.method.on_task_start(self.module)
        # After the method, so that parameters which it has replaced start without moments.
        self._new_optimizer(state.moments(self.network, self.module.optimizer) if config.train.keep_optimizer else {})
        if config.train.keep_optimizer and self.index and not self.module.optimizer.state:
            warn("train.keep_optimizer has no effect: no weight that the new task trains has moments to keep.")
        self.recorder.count_parameters()
        self.best.reset()
        config.guard.start_task(self.module.scorer.chance_loss(stage.views))
        config.growth.start_task(len(stage.views))
        self.phase = "training"

    def _train_task(self) -> None:
        config, module = self.config, self.module
        telemetry = [Telemetry(self.recorder, module)] if self.network.reports else []
        # In this order, so that the best state and the checkpoints hold a step that has wholly ended.
        afterwards = [
            PenaltyWatch(),
            scores.Checkups(config.evaluation.every_n_steps, self._check_up),
            *telemetry,
            Validator([self.recorder, *telemetry, config.growth, self.best]),
        ]
        callbacks = [
            config.method,
            *[self.rehearsal] * (self.rehearsal.settings.size > 0),
            self.recorder,
            config.guard,
            InOrder(*(callback.on_step_end for callback in afterwards), lambda trainer, _: self._after_step(trainer)),
        ]
        while module.cursor.step < module.budget:
            if config.growth.pending:
                self._grow()
            try:
                config.trainer.trainer(self.device, callbacks, config.train.accumulate).fit(module)
            except TooManySkips as error:
                self._checkpoint()
                place = self._folder.adapters / "last-good"
                self.recorder.save_adapter(place)
                raise TooManySkips(
                    f"Task '{module.task_name}': {error} The last good weights are in {place}."
                ) from None
            self._stop_if_asked()

    def _after_step(self, trainer: Trainer) -> None:
        heartbeat.beat()
        if trainer.should_stop and not self.config.growth.pending:
            warn("The method set trainer.should_stop, which has no effect: a task always takes all of its steps.")
        due = self.config.checkpoint.due(self.recorder.record.step, time.monotonic() - self._saved_at)
        signum, save, ended = ranks.largest([self._stop.signum, due, self._has_met_its_limit()])
        if ended:
            self.module.cursor.end = self.module.cursor.step
        if signum or ended:
            trainer.should_stop = True
        elif save:
            self._checkpoint()
            self.recorder.publish("running")

    def _has_met_its_limit(self) -> bool:
        settings = self.config.train
        if not settings.open_ended:
            return False
        self.recorder.tick()
        late = settings.max_seconds is not None and self.recorder.record.seconds["train"] >= settings.max_seconds
        return late or self.config.growth.exhausted

    def _grow(self) -> None:
        """Back to the best weights, grow, and restart the schedule. The steps rolled back stay spent."""
        module, record = self.module, self.recorder.record
        rolled_back = self._roll_back()
        before = module.scorer.probe(module.view)
        carried = state.moments(self.network, module.optimizer)
        reseed(self.config.seed, "growth", module.task_name, module.cursor.step)
        loss_before = module.validation_loss() if self.best.state is None else self.best.loss
        carried = grow(module, self.config.growth, self.config.method, carried)
        self.best.loss = module.validation_loss()
        self._new_optimizer(carried)
        module.cursor.schedule_start = module.cursor.step
        self.recorder.count_parameters()
        event = {
            "task": module.task_name,
            "step": record.step,
            "kind": self.config.growth.kind,
            "output_change": float((module.scorer.probe(module.view) - before).abs().nan_to_num().max()),
            "validation_loss": [loss if math.isfinite(loss) else None for loss in (loss_before, self.best.loss)],
            "steps_rolled_back": rolled_back,
            "trainable_parameters": record.parameters["trainable"],
        }
        record.growth.append(event)
        self.recorder.event("growth", **event)
        self.recorder.display.say(
            f"{self.recorder.title()}  plateau at step {module.cursor.step}: "
            f"{event['kind']} growth to {event['trainable_parameters']:,} trained parameters"
        )
        self.best.retake()

    def _consolidate(self) -> None:
        if self.config.train.restore_best:
            self._roll_back()
        reseed(self.config.seed, "task end", self.module.task_name)
        self.config.method.on_task_end(self.module)
        self.rehearsal.on_task_end()
        self.phase = "scoring"

    def _record_task(self) -> None:
        recorder, stage, method = self.recorder, self.module.stage, self.config.method
        last = stage.tasks[-1]
        test, validation = self._score_all(begun=last + 1)
        recorder.save_adapter(self._folder.adapter(last, self.sequence.tasks[last].name))
        recorder.finish_stage(test, validation)
        recorder.count_state(
            method.state_bytes(self.module) + size_in_bytes(self.rehearsal.state_dict()),
            self.module.pool.epoch_size() if len(stage.views) > 1 else len(self.rehearsal.buffer),
        )
        self.index, self.phase = last + 1, "waiting"
        self._checkpoint()
        recorder.publish("running")

    def _score_all(self, begun: int) -> tuple[list[Score], list[Score]]:
        tasks = len(self.sequence.tasks)
        wanted = tasks if self.config.evaluation.future_tasks else begun
        views = [self.sequence.scoring_view(index, begun) if index < wanted else None for index in range(tasks)]
        return self._score(views, self._stop_if_asked)

    def _check_up(self) -> None:
        self.recorder.check_up(*self._score(self.module.stage.earlier, lambda: None))

    def _score(self, views: Sequence[TaskView | None], pause: Callable[[], None]) -> tuple[list[Score], list[Score]]:
        found = []
        with self.recorder.timing("evaluate"), evaluation_mode(self.network):  # once, and not for every task
            for view in views:
                pause()
                if view is not None:
                    self.recorder.display.scoring(view.task.name)
                found.append(scores.score(self.module, self.config.method, view))
        return [test for test, _ in found], [validation for _, validation in found]

    def _stop_if_asked(self) -> None:
        (signum,) = ranks.largest([self._stop.signum])
        if signum:
            self._checkpoint()
            if self.config.train.open_ended and self.phase != "waiting":
                self.recorder.save_adapter(self._folder.latest_adapter)
            advice = f"The run is saved at step {self.recorder.record.step}."
            raise Interrupted(int(signum), f"{advice} Continue with: {resume_command(self._folder.path)}")

    def _checkpoint(self) -> None:
        def write() -> None:
            self.recorder.events.flush()
            if self.best.state is not None and self.best.state is not self._saved_best:
                self._checkpoints.save_best(self.best.state)
            self._checkpoints.save(self.state_dict())

        self.recorder.count_memory()
        with heartbeat.while_busy():
            ranks.on_first(write)
        self._saved_at, self._saved_best = time.monotonic(), self.best.state
