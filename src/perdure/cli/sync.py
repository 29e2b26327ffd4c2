"""`perdure sync`"""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from perdure.analysis import runs
from perdure.storage.files import absolute
from perdure.storage.folder import SWEEP_FILE
from perdure.system.errors import InputError, RunError
from perdure.tracking.config import WeightsAndBiases


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("perdure sync", description="Send finished runs to W&B, once each.")
    parser.add_argument(
        "folders", metavar="DIR", type=absolute, nargs="+", help="a run, a sweep, or any folder above those"
    )
    parser.add_argument("--project", help="unset, the run's own tracker.project, or perdure")
    parser.add_argument("--entity", help="unset, the run's own tracker.entity, or your default")
    parser.add_argument("--artifact", action="store_true", default=None, help="send each run's last adapter too")
    flags = parser.parse_intermixed_args(arguments)
    given = {key: value for key in ("project", "entity", "artifact") if (value := getattr(flags, key)) is not None}

    destinations: dict[str, tuple[dict[str, Any], dict[Path, None]]] = {}
    for run in map(runs.read, runs.find(flags.folders)):
        if isinstance(run, runs.Skipped):
            print(f"Not sent, as it is {run.status}: {run.folder}", file=sys.stderr)
            continue
        own = {key: value for key, value in run.config.get("tracker", {}).items() if key in asdict(WeightsAndBiases())}
        settings = own | given | {"mode": "auto"}
        folders = destinations.setdefault(repr(settings), (settings, {}))[1]
        folders[run.folder] = None
        if (run.folder.parent / SWEEP_FILE).exists() and run.folder not in flags.folders:
            folders[run.folder.parent] = None
    if not destinations:
        raise InputError(f"There are no finished runs under {', '.join(map(str, flags.folders))}.")
    sent = [WeightsAndBiases(**settings).send(list(folders)) for settings, folders in destinations.values()]
    if not all(sent):
        raise RunError("Some runs were not sent. The same command tries those again.")
