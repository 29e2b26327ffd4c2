"""An update from its command to its folder: settings, training in a hidden folder, and moving that into place."""

import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from perdure.launch.job import Job
from perdure.launch.start import launch
from perdure.storage.folder import RunFolder
from perdure.system.errors import InputError, Interrupted
from perdure.updating.settings import update_settings
from perdure.updating.staging import staging


def update(
    run: Path,
    data: Path | None,
    out: Path,
    changes: Sequence[str] = (),
    trust: bool = False,
    config_dir: str | None = None,
) -> dict[str, Any]:
    """Teach the finished `run` the rows in `data`, and return the result of the new run in `out`."""
    for name, place in (("RUN", run), ("DATA", data)):
        if place is not None and out.resolve().is_relative_to(place.resolve()):
            raise InputError(f"--out {out} lies in {name}, which an update only reads. Choose a folder beside it.")
    earlier = RunFolder(run)
    settings = update_settings(earlier, data, changes, trust, config_dir)
    with staging(out, _stamp(settings, earlier, data)) as place:
        try:
            ended = launch(Job(settings, place), "fork" if sys.platform == "linux" else "spawn")
        except Interrupted as stop:
            raise Interrupted(stop.signum, "To go on from there, give the same command again.") from None
    return ended.result


def _stamp(settings: Mapping[str, Any], run: RunFolder, data: Path | None) -> str:
    """Equal for two tries only if they have the same settings, and neither RUN nor DATA has been touched in between."""
    files = [run.result, *([] if data is None else [data, *sorted(data.rglob("*"))])]
    times = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
    return hashlib.sha256(json.dumps([settings, times], sort_keys=True).encode()).hexdigest()
