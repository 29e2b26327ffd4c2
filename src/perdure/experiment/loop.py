"""The task loop: for each task, fit (grow, fit again…), consolidate, score all tasks, record."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer

from perdure.errors import Interrupted, RunError, one_line
from perdure.experiment import scores
from perdure.experiment.advice import PenaltyWatch
from perdure.experiment.config import RunConfig
from perdure.experiment.parts import Parts
from perdure.experiment.recorder import Recorder
from perdure.experiment.sharing import Sharing
from perdure.experiment.telemetry import Telemetry
from perdure.growth import structure
from perdure.lora import lora_layers
from perdure.processes import StopRequest
from perdure.results.folder import RunFolder, resume_command
from perdure.results.metrics import Score
from perdure.results.record import Record
from perdure.seeding import reseed
from perdure.tasks.sequence import Stage, TaskView
from perdure.training import ranks, state
from perdure.training.checkpoints import Checkpoints
from perdure.training.frozen_prefix import remember_prefix
from perdure.training.guard import TooManySkips
from perdure.training.module import Cursor, TaskModule
from perdure.training.protocol import InOrder
from perdure.training.tensor_tree import size_in_bytes, snapshot
from perdure.training.validation import KeepBest, Validator

CHECKPOINT_FORMAT = 1

Phase = Literal["waiting", "training", "scoring"]


class TaskLoop:
    """Between any two steps or phases, `state_dict` holds all that the rest of the run depends on."""

    def __init__(self, config: RunConfig, parts: Parts, record: Record, device: torch.device, started: float) -> None:
        self.config, self.parts, self.device = config, parts, device
        self.network, self.sequence = parts.network, parts.sequence
        self.module = TaskModule(
            self.network,
            config.train,
            config.schedule,
            config.optimizer.lr,
            config.trainer,
            config.seed,
        ).to(device)
        # A method from outside might unfreeze or rewrite any weight.
        ours = type(config.method).__module__.startswith("perdure.")
        if config.train.cache_prefix and ours and not config.growth.reshapes:
            remember_prefix(self.sequence, self.module.scorer, config.method.without_dropout)
        self.rehearsal = config.method.rehearsal(config.replay)
        self.recorder = Recorder(config, parts, self.module, record, started)
        self.best = KeepBest(self._state_without_best)
        self.index = 0  # of the task that is next, or of the first new one in the stage under way
        self.phase: Phase = "waiting"
        self._stop = StopRequest()
        self._event_bytes = 0
        self._first_ranks = [layer.rank for layer in lora_layers(self.network).values()]
        self._saved_best: dict[str, Any] | None = None
        self._add_heads(begun=0)
        self._new_optimizer({})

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
        self.recorder.count_parameters()
        self.best.reset()
        chance = (view.task.objective.chance_loss(len(view.labels) or self.network.width) for view in stage.views)
        config.guard.start_task(max(chance))
        config.growth.start_task(len(stage.views))
        self.phase = "training"

    def _set_stage(self, cursor: Cursor) -> Stage:
        method = self.config.method
        stage = self.sequence.stage(method.stage(self.index, len(self.sequence.tasks)))
        self._add_heads(begun=stage.tasks.stop)
        self.module.set_stage(stage, cursor, all_heads=method.trains_all_heads or self.rehearsal.settings.size > 0)
        self.rehearsal.set_stage(self.module)
        return stage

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
        if change := self.config.growth.grow(self.network):
            carried = change.follow(carried)
            self.config.method.on_growth(module, change)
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

    def _roll_back(self) -> int:
        """Restore the best weights with their moments and method state. Returns how many steps that undid."""
        if self.best.state is None:
            return 0
        self._load_learning(self.best.state)
        return self.module.cursor.step - self.best.state["cursor"]["step"]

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
        with self.recorder.timing("evaluate"):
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
        ranks.on_first(write)
        self._saved_at, self._saved_best = time.monotonic(), self.best.state

    def _add_heads(self, begun: int) -> None:
        for name in self.sequence.heads(begun):
            reseed(self.config.seed, "head", name)
            self.network.add_head(name, len(self.sequence.head_labels[name]))
        self.recorder.count_parameters()

    def _new_optimizer(self, moments: state.Moments) -> None:
        self.module.optimizer = self.config.optimizer.build([p for p in self.network.parameters() if p.requires_grad])
        state.load_moments(self.network, self.module.optimizer, moments)

    def _state_without_best(self) -> dict[str, Any]:
        self.recorder.tick()
        config = self.config
        return {
            "format": CHECKPOINT_FORMAT,
            "task": self.index,
            "phase": self.phase,
            "cursor": asdict(self.module.cursor),
            "structure": list(self.network.history),
            "first_ranks": self._first_ranks,
            "heads": self.sequence.head_labels,
            "objectives": {task.name: asdict(task.objective) for task in self.sequence.tasks},
            "weights": self.module.trained_weights(),
            "moments": state.moments(self.network, self.module.optimizer),
            "method": config.method.state_dict(),
            "adapter_per_task": config.method.adapter_per_task,
            "replay": self.rehearsal.state_dict(),
            "guard": config.guard.state_dict(),
            "growth": config.growth.state_dict(),
            "record": self.recorder.record.state_dict(),
            "event_bytes": self.recorder.events.size(),
        }

    def state_dict(self) -> dict[str, Any]:
        return self._state_without_best() | {"best": self.best.state_dict() if self.phase == "training" else None}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self.index, self.phase, self._event_bytes = stored["task"], stored["phase"], stored["event_bytes"]
        self.recorder.record = Record.from_state_dict(stored["record"])
        structure.rebuild(self.network, stored["structure"])
        # Growth and merging change ranks. Another rank to start from is a mismatch, which loading will name.
        state.fit_adapters(self.network, stored["weights"], grown=stored["first_ranks"] == self._first_ranks)
        self._add_heads(begun=self.index)
        self.rehearsal.load_state_dict(stored["replay"])  # before the stage, whose priorities come from its seed
        if self.phase != "waiting":
            self._set_stage(Cursor(**stored["cursor"]))
        self._load_learning(stored)
        for key, callback in (
            ("guard", self.config.guard),
            ("growth", self.config.growth),
            ("best", self.best),
        ):
            if stored[key]:
                callback.load_state_dict(stored[key])

    def _load_learning(self, stored: dict[str, Any]) -> None:
        state.load_weights(self.module.trained_weights(), stored["weights"])
        self._new_optimizer(stored["moments"])
        if stored["method"]:
            self.config.method.load_state_dict(snapshot(stored["method"]))
            self.config.method.move_to(self.device)
        self.rehearsal.load_state_dict(stored["replay"])
