"""Where each job stands, on standard error: a live table on a terminal, a line for each change anywhere else."""

import os
import sys
import time
from collections import Counter
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from perdure.reporting.text import duration
from perdure.sweeps.manifest import SweepJob
from perdure.sweeps.progress import say
from perdure.system import heartbeat

# In the order in which a table that is too long for the screen shows them.
_COLOURS = {
    "running": "cyan",
    "failed": "red",
    "queued": "dim",
    "stopped": "yellow",
    "finished": "green",
    "paused": "blue",
}
_SECONDS_BEFORE_A_WAIT_SHOWS = 3.0
ENDED = ("finished", "failed", "paused")


@dataclass
class JobProgress:
    job: SweepJob
    state: str = "queued"
    detail: str = ""
    began: float | None = None
    seconds: float | None = None
    awaited: str = ""  # what it was last said to wait for


class Board:
    def __init__(self) -> None:
        self.entries: dict[str, JobProgress] = {}
        live = Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
        self._live = live if sys.stderr.isatty() else None

    def open(self) -> AbstractContextManager[object]:
        return self._live or nullcontext()

    def named(self, *states: str) -> set[str]:
        return {name for name, entry in self.entries.items() if entry.state in states}

    def update(self, name: str, state: str, detail: str = "") -> None:
        entry = self.entries[name]
        if state == entry.state:
            return
        if state == "running":
            entry.began = time.monotonic()
        elif entry.began is not None:
            entry.seconds = time.monotonic() - entry.began
        entry.state, entry.detail = state, detail
        if state == "failed" or (self._live is None and entry.began is not None) or (self._live is None and detail):
            done = f"[{len(self.named(*ENDED))}/{len(self.entries)}]"
            say(f"{done} {state:8} {name}" + (f": {detail}" if detail else ""))

    def note_waiting(self) -> None:
        """Say once what a job waits for, if that takes a while. The live table shows it anyway."""
        for entry in self.entries.values():
            if entry.state == "running" and entry.began is not None and self._live is None:
                _, awaited = heartbeat.read(entry.job.folder.heartbeat)
                if awaited not in ("", entry.awaited) and time.monotonic() - entry.began > _SECONDS_BEFORE_A_WAIT_SHOWS:
                    entry.awaited = awaited
                    say(f"{entry.job.name} is waiting for {awaited}")

    def refresh(self) -> None:
        if self._live is not None:
            self._live.update(self._table(self._live.console), refresh=True)

    def _table(self, console: Console) -> Table:
        counts = Counter(entry.state for entry in self.entries.values())
        shown = (state for state in _COLOURS if counts[state] or state not in ("stopped", "paused"))
        caption = ", ".join(f"{counts[state]} {state}" for state in shown)
        # Short of the full width, or the ^C that a terminal echoes would wrap and leave a line of the table behind.
        table = Table(box=None, caption=caption, caption_justify="left", width=console.width - 3, pad_edge=False)
        rows = max(3, console.height - 5)
        for title, ratio in (("job", 2), ("state", None), ("time", None), ("", 3)):
            table.add_column(title, no_wrap=True, ratio=ratio)
        for entry in sorted(self.entries.values(), key=lambda entry: list(_COLOURS).index(entry.state))[:rows]:
            seconds, detail = entry.seconds, entry.detail
            if entry.state == "running" and entry.began is not None:
                seconds, detail = time.monotonic() - entry.began, _last_line(entry.job)
            elapsed = "" if seconds is None else duration(seconds)
            table.add_row(Text(entry.job.name), Text(entry.state, _COLOURS[entry.state]), elapsed, Text(detail))
        return table


def _last_line(job: SweepJob) -> str:
    with suppress(OSError, IndexError), job.folder.log.open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 500))
        return log.read().decode(errors="replace").splitlines()[-1]
    return ""
