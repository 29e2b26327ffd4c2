"""`events.jsonl`: one JSON object a line for each step, skip, validation, growth and finished task."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any

from perdure.results.files import cannot_write

FORMAT = 1
_FLUSH_SECONDS = 1.0


class EventLog:
    """The one file that is appended to rather than replaced. With no path it discards what it is given."""

    def __init__(self, path: Path | None, keep_bytes: int = 0) -> None:
        """Drops all past `keep_bytes`: a resumed run repeats the steps since its checkpoint, and logs them anew."""
        self._path = path
        self._pending: list[str] = []
        self._flushed_at = time.monotonic()
        self._size = 0
        if path is not None and path.exists():
            self._size = min(keep_bytes, path.stat().st_size)
            os.truncate(path, self._size)
        if not self._size:
            self.write("start", format=FORMAT)

    def write(self, event: str, **fields: Any) -> None:
        if self._path is not None:
            # JSON has no NaN.
            plain = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
            self._pending.append(json.dumps({"event": event, **plain}) + "\n")
            if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
                self.flush()

    def size(self) -> int:
        """The length of the file once all that has been written is in it."""
        return self._size + sum(map(len, self._pending))  # json.dumps writes ASCII: a character is a byte

    def flush(self) -> None:
        if self._path is not None and self._pending:
            try:
                with self._path.open("ab") as file:
                    file.truncate(self._size)  # a write that failed half-way may have left part of a line
                    file.write("".join(self._pending).encode())
            except OSError as error:
                raise cannot_write(self._path, error) from None
            self._size = self.size()
            self._pending.clear()
        self._flushed_at = time.monotonic()
