"""The Python entry points. Their imports are deferred, so that `import perdure` is instant."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perdure.errors import InputError
from perdure.warning_log import warn

if TYPE_CHECKING:
    from perdure.experiment.config import RunConfig
    from perdure.experiment.trained import TrainedModel
    from perdure.results.folder import RunFolder


def run(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> dict[str, Any]:
    """One run, as `perdure run` does it. Returns the content of its `result.json`, and its `folder`.

    It leaves Hydra's global state alone, so it works in a notebook and inside another Hydra app.
    """
    from perdure.configuration.loader import Loader
    from perdure.configuration.quoting import quoted
    from perdure.configuration.settings import resolve

    if isinstance(overrides, str):
        raise InputError(f"overrides must be a list of strings, such as {overrides.split()}.")
    config = Loader(None if config_dir is None else str(config_dir)).compose(quoted(overrides))
    if config.hydra.runtime.choices.get("sweep"):
        raise InputError("perdure.run makes one run. Start a sweep from the command line.")
    return _launch(resolve(config), None)


def resume(folder: str | Path, overrides: Sequence[str] = (), trust: bool = False) -> dict[str, Any]:
    """Finish an interrupted run, as `perdure resume` does. Returns what `run` returns."""
    from perdure.configuration.settings import stored
    from perdure.results.folder import RunFolder

    path = Path(folder).absolute()
    return _launch(stored(RunFolder(path), list(overrides), trust), path)


def load(
    folder: str | Path, after: str | None = None, overrides: Sequence[str] = (), trust: bool = False
) -> "TrainedModel":
    """A run's trained model, on the CPU and in evaluation mode; with `after`, as it was after that task."""
    from perdure.experiment import trained

    return trained.load(*open_run(Path(folder).expanduser().absolute(), overrides, trust), after)


def merge(
    adapters: Sequence[str | Path],
    method: str,
    out: str | Path,
    *,
    weights: Sequence[float] | None = None,
    density: float | None = None,
    t: float | None = None,
    rank: int | None = None,
    seed: int = 42,
) -> dict[str, Any]:
    """Write the merge of LoRA adapters, as `perdure merge` does.

    Returns its `folder`, each module's rank in `ranks`, and what truncation cost: `relative_error` over all
    modules, which is None for an exact merge, and `errors` for each truncated one.
    """
    from perdure.merging.folders import merge_folders
    from perdure.merging.rules import Rule

    if isinstance(adapters, str | Path):
        raise InputError("adapters must be a list of folders.")
    places = [Path(place).expanduser().absolute() for place in (*adapters, out)]
    rule = Rule(method, None if weights is None else list(weights), density, t, rank, seed)
    return merge_folders(places[:-1], rule, places[-1])


def open_run(path: Path, overrides: Sequence[str], trust: bool) -> tuple["RunFolder", "RunConfig"]:
    """For use in one process, on whatever device is here."""
    from perdure.configuration.settings import stored
    from perdure.results.folder import RunFolder

    folder = RunFolder(path)
    for line in overrides:
        if line.startswith(("trainer.devices=", "trainer.num_nodes=", "checkpoint.", "train.max_seconds=")):
            warn(f"{line} has no effect: a trained model is used in one process, and does not train.")
    settings = stored(folder, ["trainer.accelerator=auto", *overrides, "trainer.devices=1"], trust)

    from perdure.experiment.config import parse

    return folder, parse(settings)


def _launch(settings: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    from perdure.experiment.job import Job
    from perdure.experiment.launch import launch

    outcome = launch(Job(settings, folder))
    return {**outcome.result, "folder": str(outcome.folder)}
