"""The Python entry points. Their imports are deferred, so that `import perdure` is instant."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perdure.errors import InputError


def run(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> dict[str, Any]:
    """One run, as `perdure run` does it. Returns the content of its `result.json`, and its `folder`.

    It leaves Hydra's global state alone, so it works in a notebook and inside another Hydra app.
    """
    from perdure.configuration.loader import Loader
    from perdure.configuration.settings import resolve

    if isinstance(overrides, str):
        raise InputError(f"overrides must be a list of strings, such as {overrides.split()}.")
    config = Loader(None if config_dir is None else str(config_dir)).compose(list(overrides))
    if config.hydra.runtime.choices.get("sweep"):
        raise InputError("perdure.run makes one run. Start a sweep from the command line.")
    return _launch(resolve(config), None)


def resume(folder: str | Path, overrides: Sequence[str] = (), trust: bool = False) -> dict[str, Any]:
    """Finish an interrupted run, as `perdure resume` does. Returns what `run` returns."""
    from perdure.configuration.settings import stored
    from perdure.results.folder import RunFolder

    path = Path(folder).absolute()
    return _launch(stored(RunFolder(path), list(overrides), trust), path)


def _launch(settings: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    from perdure.experiment.job import Job
    from perdure.experiment.launch import launch

    outcome = launch(Job(settings, folder))
    return {**outcome.result, "folder": str(outcome.folder)}
