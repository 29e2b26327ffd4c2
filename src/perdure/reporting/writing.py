"""Reports as files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from perdure.analysis.comparison import Comparison
from perdure.analysis.history import History
from perdure.reporting import of_run, of_sweep
from perdure.storage.files import write_atomically
from perdure.storage.folder import RunFolder


def run_report(folder: RunFolder, result: Mapping[str, Any] | None) -> str:
    return of_run.page(folder, result, History(folder.events).update()).html()


def comparison_report(comparison: Comparison, title: str, beside: Path) -> str:
    """Its links to the runs' own reports are relative to the folder `beside`."""

    def link(folder: Path) -> str:
        return quote(os.fsencode(os.path.relpath(RunFolder(folder).report, beside)))

    return of_sweep.page(comparison, title, link).html()


def prepare_sweep_reports(sweep: Path) -> None:
    """Before its jobs start: the one copy of the chart library that their reports share."""


def write_sweep_report(sweep: Path, comparison: Comparison) -> None:
    write_atomically(RunFolder(sweep).report, comparison_report(comparison, sweep.name, sweep))
