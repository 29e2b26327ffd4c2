"""The loop on a stream: predict the rows that arrive, wait for a batch of labels, make room for new classes, train.

It is the task loop with one task, and takes its steps in the same fits. The task's labels and its head grow as classes
arrive. So no later class changes a tensor's shape, a random draw or a sum, and hence no bit of an earlier prediction.
"""

import math
import time
from typing import Any, cast

from perdure.building.components import RunComponents
from perdure.building.config import RunConfig
from perdure.evaluation.counting import CountingScorer
from perdure.features.frozen_prefix import forget_prefix
from perdure.growth.callback import PlateauGrowth
from perdure.recording.stream_recorder import StreamRecorder
from perdure.runs.head_upkeep import HeadUpkeep
from perdure.runs.loop import TaskLoop
from perdure.runs.streaming.growth import PendingStreamGrowth
from perdure.runs.streaming.listeners import listeners
from perdure.runs.streaming.scoring import StreamScoring
from perdure.runs.streaming.upkeep import StreamUpkeep
from perdure.state.run_state import STREAM_STATE_FORMAT
from perdure.storage.record import Record
from perdure.streams.ordered import Ordered
from perdure.streams.stream import Arrival, Stream
from perdure.system import heartbeat
from perdure.system.seeding import reseed
from perdure.tasks.sequence import Stage
from perdure.training.context import Context
from perdure.training.stream_context import StreamContext


class StreamLoop(TaskLoop):
    scorer_type, context_type, recorder_type = CountingScorer, StreamContext, StreamRecorder
    context: StreamContext

    def __init__(
        self, config: RunConfig, components: RunComponents, record: Record, started: float, warnings: list[str]
    ) -> None:
        super().__init__(config, components, record, started, warnings)
        forget_prefix(self.sequence)  # in one pass it saves little, and it would hold the states of all rows
        self._stream, self._task = cast(Stream, config.stream), self.sequence.tasks[0]
        self._all_labels, self._targets = self._task.labels, self._task.splits["train"].targets.numpy()
        self._heads = _HeadsThatNeverLookAhead(self, self._trials)
        self._upkeep, self._listeners = StreamUpkeep(self.context, config.method, self._stream), listeners(self)
        self._scores = StreamScoring(self, self._all_labels, self._listeners)
        record.stream = {"rows": [], "scores": [], "baselines": {}}

    def _splits_to_read_late(self) -> tuple[str, ...]:
        """Features that are computed ahead come in batches of any rows, so later rows would change their last bits.

        That is harmless in a blurry stream and in published data, whose rows are fixed once and for all.
        """
        return ("train",) if isinstance(self.config.stream, Ordered) and not self.sequence.tasks[0].is_public else ()

    def _run_tasks(self, tasks: int) -> None:
        self._scores.open(self._folder)
        super()._run_tasks(tasks)

    def _begin_task(self) -> None:
        self._know_classes(1)  # the first row's, which is not predicted until its label has arrived
        self._upkeep.admit_classes(self.sequence.head_labels)
        super()._begin_task()
        # A new class or a drift makes the loss jump, and those are the steps that must not be skipped.
        self.config.guard.start_task(math.inf)
        for listener in self._listeners:
            listener.begin(self.context)

    def _train_task(self) -> None:
        context = self.context
        while arrival := self._stream.arrival(context.cursor.step):
            if isinstance(growth := self.config.growth, PlateauGrowth) and growth.pending:
                PendingStreamGrowth(self, growth, self._stop).settle()
            context.arrival = arrival
            if context.cursor.step % self._stream.updates_per_batch == 0:  # a fit may also end within a batch's steps
                self._scores.predict_until(arrival.arrived)
                self._admit_classes(arrival)
                self._begin_batch(arrival)
            if context.budget:
                self._fit_or_keep_last_good([*self._listeners, self])
            else:
                self._end_batch_without_steps()
            self._stop_if_asked()

    def after_step(self, context: Context) -> None:
        """Within a fit, it goes on to the next batch itself, unless that has a new class: growing a head ends a fit."""
        trainer, ends_batch = self.module.trainer, self.context.is_last_update
        if ends_batch:
            self._end_batch()
        super().after_step(context)
        if trainer.should_stop or not ends_batch:
            return
        if arrival := self._stream.arrival(self.context.cursor.step):
            self._scores.predict_until(arrival.arrived)
        if arrival and self._classes_with(arrival) == len(self._task.labels):
            self._begin_batch(arrival)
        else:
            trainer.should_stop = True

    def _begin_batch(self, arrival: Arrival) -> None:
        self.context.arrival = arrival
        for listener in self._listeners:
            listener.before_batch(self.context, arrival.rows)
        if self.context.budget:
            self._upkeep.consolidate_if_due(arrival.rows.start)

    def _end_batch(self) -> None:
        if self.context.budget:
            self._upkeep.fill_buffer(self.context.arrival.rows)
        for listener in self._listeners:
            listener.after_batch(self.context, self.context.arrival.rows)

    def _end_batch_without_steps(self) -> None:
        """`checkpoint.every_n_steps` then counts batches."""
        cursor, updates, rows = self.context.cursor, self._stream.updates_per_batch, self.context.arrival.rows
        heartbeat.beat()
        cursor.step += updates
        self._end_batch()
        self.recorder.display.busy(f"{self.recorder.title()}  row {rows.stop:,}/{len(self._targets):,}")
        if self.config.checkpoint.due(cursor.step // updates, time.monotonic() - self._saved_at):
            self._checkpoint()
            self.recorder.publish("running")

    def _classes_with(self, arrival: Arrival) -> int:
        """How many classes there are once the batch's labels have arrived. They are numbered as they arrive."""
        return max(len(self._task.labels), int(self._targets[arrival.rows.start : arrival.rows.stop].max()) + 1)

    def _admit_classes(self, arrival: Arrival) -> None:
        if (classes := self._classes_with(arrival)) > len(self._task.labels):
            self._know_classes(classes)
            self._upkeep.admit_classes(self.sequence.head_labels)
            self._set_stage(self.context.cursor)

    def _know_classes(self, count: int) -> None:
        self._task.labels = self._all_labels[:count]
        self.sequence.head_labels = {self._task.name: self._task.labels}

    def _validate_if_due(self) -> None:
        """Nothing that trains may read the validation rows, which have classes that are still to come."""

    def _consolidate(self) -> None:
        method = self.config.method
        reseed(self.config.seed, "task end", self.context.task_name)
        method.move_to(self.context.device)
        method.end_task(self.context)
        with self.serving_the_newest(1):
            for listener in self._listeners:
                listener.end(self.context)
            if not isinstance(self._stream, Ordered):  # which `LastPredictions` has calibrated
                self._heads.calibrate()
        self.phase = "scoring"

    def _judge_task(self) -> None:
        self._scores.finish()

    def _state_bytes(self) -> int:
        return super()._state_bytes() + sum(listener.size_in_bytes() for listener in self._listeners)

    def state_dict(self) -> dict[str, Any]:
        own = {
            "format": STREAM_STATE_FORMAT,
            "classes": len(self._task.labels),
            "scores": self._scores.state_dict(),
            "listeners": {type(listener).__name__: listener.state_dict() for listener in self._listeners},
        }
        return super().state_dict() | {"heads": {self._task.name: self._all_labels}, "stream": own}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        own, scorer = stored["stream"], cast(CountingScorer, self.context.scorer)
        self._know_classes(own["classes"])
        super().load_state_dict(stored)
        cost = stored["record"]["cost"]
        scorer.rows_forward, scorer.rows_backward = cost["rows_forward"], cost["rows_backward"]
        self._scores.load_state_dict(own["scores"])
        for listener in self._listeners:
            listener.load_state_dict(own["listeners"][type(listener).__name__])


class _HeadsThatNeverLookAhead(HeadUpkeep):
    def begin_task(self, stage: Stage) -> None:
        """A task's rows would be looked at here, and a stream's have not arrived."""
