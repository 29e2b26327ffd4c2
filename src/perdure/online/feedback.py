"""Learning from JSON Lines, in a file or on standard input, for as long as they come."""

import io
import json
import queue
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perdure.data.reading.decoding import MAX_ROW_CHARACTERS, open_bytes
from perdure.data.reading.json_records import DECODER
from perdure.errors import InputError, Interrupted, RunError, UnmetNeed
from perdure.online.learner import OnlineLearner
from perdure.processes import StopRequest
from perdure.reporting.text import printable
from perdure.training.guard import TooManySkips
from perdure.warning_log import warn

_SECONDS_BETWEEN_LINES = 5.0


class FeedbackLearner(OnlineLearner):
    """It waits for each line to be learned, so none is dropped."""

    def follow(self, feedback: Path | None, out: Path) -> None:
        """`out` is saved first, as often as `checkpoint.*` says, and at the end, however that comes."""
        if any(line.startswith("online.queue=") for line in self._overrides):
            warn("online.queue has no effect: `perdure adapt` waits for each line to be learned.")
        before, existed = self.statistics(), out.exists()
        self.save(out)
        try:
            with StopRequest().listening() as stop:
                self._consume(feedback, out, stop)
                self.save(out)
        except (TooManySkips, UnmetNeed) as error:
            self.save(out)
            raise RunError(f"{error} The last good weights are in {out}.") from None
        except InputError as error:
            self.save(out)
            if self._has_read_none(before):
                _remove(out, existed)
                raise
            raise InputError(f"{error} What came before is learned, and saved in {out}.") from None
        if stop.signum:
            raise Interrupted(stop.signum, f"What was learned is in {out}. `perdure adapt` goes on from that folder.")

    def _consume(self, feedback: Path | None, out: Path, stop: StopRequest) -> None:
        name, before, tally = feedback or "Standard input", self.statistics(), self._session.stepper.tally
        saved_at = shown_at = time.monotonic()
        saved_step = tally.steps
        for number, line in _arriving(feedback, stop):
            if line is not None and line.strip():
                self._learn_line(line, number, name, feedback.parent if feedback else Path())
            now = time.monotonic()
            due = self._session.config.checkpoint.due(tally.steps, now - saved_at)
            if due and tally.steps != saved_step and not self._pending:  # saving would cut a batch short
                self.save(out)
                saved_at, saved_step = time.monotonic(), tally.steps
            if line is not None and now - shown_at > _SECONDS_BETWEEN_LINES and tally.examples:
                shown_at, loss = now, tally.loss_sum / tally.examples
                print(f"line {number}  step {tally.steps}  mean loss {loss:.4f}", file=sys.stderr, flush=True)
        if not stop.signum and self._has_read_none(before):
            raise InputError(f"{name} has no line with the task's columns and a quality, so nothing is written.")

    def _learn_line(self, line: str, number: int, name: object, beside: Path) -> None:
        try:
            with self._counting_malformed():
                row = _decoded(line)
            for column in row.keys() & {task.columns.get("image", "") for task in self._session.tasks.sequence.tasks}:
                row[column] = beside / str(row[column])
            self.learn(row)
        except InputError as error:
            print(f"Warning: {name}, line {number} is skipped. {printable(str(error))}", file=sys.stderr)

    def _has_read_none(self, before: dict[str, Any]) -> bool:
        now = self.statistics()
        return all(now[name] == before[name] for name in ("examples", "skipped", "skipped_steps", "waiting"))


def _decoded(line: str) -> dict[str, Any]:
    if len(line) > MAX_ROW_CHARACTERS + 1:
        raise InputError(f"It has over {MAX_ROW_CHARACTERS:,} characters.")
    try:
        line.encode()
        row = DECODER.decode(line.lstrip("\ufeff"))
    except UnicodeEncodeError:
        raise InputError("It is not UTF-8.") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"It is not valid JSON ({getattr(error, 'msg', 'nested too deeply')}).") from None
    if not isinstance(row, dict):
        raise InputError("It must hold one JSON object, in braces.")
    return row


def _arriving(feedback: Path | None, stop: StopRequest) -> Iterator[tuple[int, str | None]]:
    """Numbered lines, and None while it waits for one. A thread reads, as a signal does not end a blocked read."""
    lines: queue.Queue[str | Exception | None] = queue.Queue(maxsize=64)

    def read() -> None:
        try:
            with open_bytes(feedback) if feedback else open(0, "rb", closefd=False) as file:
                text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")
                while line := text.readline(MAX_ROW_CHARACTERS + 2):
                    lines.put(line)
                    while len(line) > MAX_ROW_CHARACTERS + 1 and not line.endswith("\n"):
                        line = text.readline(MAX_ROW_CHARACTERS + 2)
            lines.put(None)
        except Exception as error:
            lines.put(InputError(f"The feedback is not text ({error}).") if isinstance(error, UnicodeError) else error)

    threading.Thread(target=read, daemon=True).start()
    number = 0
    while not stop.signum:
        try:
            line = lines.get(timeout=0.2)
        except queue.Empty:
            yield number, None
            continue
        if line is None:
            return
        if isinstance(line, Exception):
            raise line
        number += 1
        yield number, line


def _remove(out: Path, existed: bool) -> None:
    shutil.rmtree(out.resolve())
    if existed:
        out.resolve().mkdir()
