"""The Python entry points. Their imports are deferred, so that `import perdure` is instant."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from perdure.errors import InputError
from perdure.merging.result import MergeResult
from perdure.storage.record import RunResult
from perdure.warning_log import warn

if TYPE_CHECKING:
    from perdure.inference.model import TrainedModel
    from perdure.runs.config import RunConfig
    from perdure.storage.folder import RunFolder


def run(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> RunResult:
    """One run, as `perdure run` does it.

    It leaves Hydra's global state alone, so it works in a notebook and inside another Hydra app.

    Args:
        overrides: As on the command line, such as ["method=si", "seed=1"].
        config_dir: A folder with your own options, such as `method/mine.yaml`.

    Returns:
        The content of its `result.json`, and its `folder`.

    Raises:
        InputError: Before training, for bad settings or data.
        RunError: For a failure with a known cause.
        Interrupted: If a signal stopped it. It can then be resumed.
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


def resume(folder: str | Path, overrides: Sequence[str] = (), trust: bool = False) -> RunResult:
    """Finish an interrupted run, as `perdure resume` does.

    Args:
        folder: The run's.
        overrides: Where things now are, or what it runs on. Nothing that it would learn from may change.
        trust: Whether code from outside perdure that the folder names may be imported.

    Returns:
        What `run` returns.
    """
    from perdure.configuration.settings import stored
    from perdure.storage.folder import RunFolder

    path = Path(folder).absolute()
    return _launch(stored(RunFolder(path), list(overrides), trust), path)


def load(
    folder: str | Path, after: str | None = None, overrides: Sequence[str] = (), trust: bool = False
) -> "TrainedModel":
    """A run's trained model, on the CPU and in evaluation mode.

    Args:
        folder: The run's.
        after: A task's name, for the model as it was after that task.
        overrides: Where things now are, such as "model.name=…".
        trust: Whether code from outside perdure that the folder names may be imported.
    """
    from perdure.inference import loading

    return loading.load(*open_run(Path(folder).expanduser().absolute(), overrides, trust), after)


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
) -> MergeResult:
    """Write the merge of LoRA adapters, as `perdure merge` does.

    Args:
        adapters: Their folders.
        method: "average", "weighted", "task_arithmetic", "slerp", "ties", "dare", "magmax" or "fisher".
        out: A folder that is not in use.
        weights: One for each adapter.
        density: The share of entries that "ties" and "dare" keep.
        t: How far "slerp" goes from the first adapter to the second.
        rank: The highest rank of the merge.
        seed: Of the entries that "dare" drops.

    Returns:
        Its `folder`, each module's rank in `ranks`, and what truncation cost: `relative_error` over all modules,
        which is None for an exact merge, and `errors` for each truncated one.
    """
    from perdure.merging.folders import merge_folders
    from perdure.merging.rules import MergeRule

    if isinstance(adapters, str | Path):
        raise InputError("adapters must be a list of folders.")
    places = [Path(place).expanduser().absolute() for place in (*adapters, out)]
    rule = MergeRule(method, None if weights is None else list(weights), density, t, rank, seed)
    return merge_folders(places[:-1], rule, places[-1])


def open_run(path: Path, overrides: Sequence[str], trust: bool) -> tuple["RunFolder", "RunConfig"]:
    """For use in one process, on whatever device is here."""
    from perdure.configuration.settings import stored
    from perdure.storage.folder import RunFolder

    folder = RunFolder(path)
    for line in overrides:
        if line.startswith(("trainer.devices=", "trainer.num_nodes=", "checkpoint.", "train.max_seconds=")):
            warn(f"{line} has no effect: a trained model is used in one process, and does not train.")
    settings = stored(folder, ["trainer.accelerator=auto", *overrides, "trainer.devices=1"], trust)

    from perdure.runs.config import parse

    return folder, parse(settings)


def _launch(settings: dict[str, Any], folder: Path | None) -> RunResult:
    from perdure.launch.job import Job
    from perdure.launch.start import launch

    outcome = launch(Job(settings, folder))
    return cast(RunResult, {**outcome.result, "folder": str(outcome.folder)})
