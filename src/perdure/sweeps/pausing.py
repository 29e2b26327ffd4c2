"""`pause.json` in a job's folder: after how many tasks the job is to pause.

It is a file so that it reaches the job on any launcher, and again after a retry or a pre-emption.
"""

from pathlib import Path

from perdure.storage.files import read_versioned, to_json, write_atomically
from perdure.storage.folder import RunFolder

FORMAT = 1


def pause_file(folder: RunFolder) -> Path:
    return folder.path / "pause.json"


def set_pause(folder: RunFolder, tasks: int | None) -> None:
    """With None, the job runs to its end."""
    write_atomically(pause_file(folder), to_json({"format": FORMAT, "after": tasks}))


def pause_after(folder: RunFolder) -> int | None:
    return read_versioned(pause_file(folder), FORMAT).get("after") if pause_file(folder).exists() else None


def has_reached_its_pause(folder: RunFolder) -> bool:
    """A job that was told to go on, and died before it did, still says "paused" from the time before."""
    if (tasks := pause_after(folder)) is None:
        return False
    result = folder.result_so_far()
    return result.get("status") == "paused" and len(result["matrix"]) >= tasks
