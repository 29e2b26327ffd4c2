"""Output folders: claiming one, locking it, and the names of a run's files."""

import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import yaml

from perdure.errors import InputError, RunError
from perdure.storage import record
from perdure.storage.files import check_format, read_versioned, safe_name, to_json, write_atomically
from perdure.storage.migrations import migrated_config

CONFIG_FORMAT = 3
SWEEP_FORMAT = 1
SWEEP_FILE = "sweep.json"
CHART_LIBRARY = "charts.js"  # in a sweep's folder, for the reports of its jobs
SHARED_WORK = ".shared"  # in a sweep's folder, until its jobs have finished
# What an adapter's folder may hold beside PEFT's two files and its manifest.
HEADS_FILE = "heads.safetensors"
BACKBONE_FILE = "backbone.safetensors"
FISHER_FILE = "fisher.safetensors"
LEARNER_FILE = "learner.safetensors"
DEFAULT_PARENT = Path("results/runs")
_SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # ten times as fast, where libyaml is there
_LOCK = ".lock"
_LOCK_WAIT_SECONDS = 10.0  # a process that was just told to stop may still be saving
_LOOK_SECONDS = 0.2  # `status_now` holds the lock for a moment


def check_unused(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(child.name != _LOCK for child in out.iterdir())):
        stored = (out / "config.yaml").exists() or (out / SWEEP_FILE).exists()
        advice = f", or continue it with `{resume_command(out)}`" if stored else ""
        raise InputError(f"out={out} is in use, and results are never overwritten. Choose another{advice}.")


def resume_command(folder: Path) -> str:
    return f"perdure resume {shlex.quote(str(folder))}"


@contextmanager
def claim(out: str | None, name: str) -> Iterator[Path]:
    """Make and lock a folder that nobody has used: `out`, or a new one named after the time and `name`."""
    try:
        path = Path(out) if out is not None else _new_default(name)
        check_unused(path)
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The output folder cannot be made: {error}. Set out= to a writable place.") from None
    with locked(path, wait=0):
        check_unused(path)  # another process may have come and gone since the first look
        yield path


def _new_default(name: str) -> Path:
    stem = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{safe_name(name)}"
    path, attempt = DEFAULT_PARENT.absolute() / stem, 1
    while True:
        try:
            path.mkdir(parents=True)
            return path
        except FileExistsError:
            attempt += 1
            path = path.with_name(f"{stem}_{attempt}")


@contextmanager
def locked(folder: Path, wait: float | None = None) -> Iterator[None]:
    """Be the folder's only writer. The system releases the lock however the process ends."""
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=_LOCK_WAIT_SECONDS if wait is None else wait)
    except filelock.Timeout:
        raise InputError(f"Another process is writing to {folder}. Wait for it to end, or stop it.") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be written to: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


class RunFolder:
    """Nothing in it names its own place, so it can be moved."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.result = path / "result.json"
        self.events = path / "events.jsonl"
        self.report = path / "report.html"
        self.base = path / "base.safetensors"
        self.tokenizer = path / "tokenizer.json"
        self.checkpoints = path / "checkpoints"
        self.adapters = path / "adapters"
        self.latest_adapter = self.adapters / "latest"  # of an open-ended run that was stopped, or of online learning
        self.task_predictions = path / "predictions"
        self.probe_predictions = path / "probes"
        self.log = path / "log.txt"
        self.heartbeat = path / ".heartbeat"  # of a sweep's job, while it runs

    def adapter(self, index: int, task: str) -> Path:
        return self.adapters / f"{index + 1:02d}-{safe_name(task)}"

    def predictions(self, after_index: int, after_name: str, task_name: str) -> Path:
        """The answers to a task's test rows, after the task at `after_index` was learned."""
        return self.task_predictions / self.adapter(after_index, after_name).name / f"{safe_name(task_name)}.jsonl"

    def predictions_of_probe(self, after_index: int, after_name: str, probe: str) -> Path:
        """Before training, `after_index` is -1."""
        return self.probe_predictions / self.adapter(after_index, after_name).name / f"{safe_name(probe)}.jsonl"

    def write_config(self, config: Mapping[str, Any]) -> None:
        content = {"format": CONFIG_FORMAT, **config}
        write_atomically(self.config, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))

    def read_config(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise InputError(f"{self.path} is not a run's folder: it has no config.yaml.")
        try:
            content = yaml.load(self.config.read_bytes(), _SAFE_LOADER)
        except yaml.YAMLError as error:
            raise InputError(f"{self.config} cannot be read: {' '.join(str(error).split())}") from None
        check_format(self.config, content, CONFIG_FORMAT)
        return migrated_config(content)

    def write_result(self, result: Mapping[str, Any]) -> None:
        write_atomically(self.result, to_json(result))

    def read_result(self) -> dict[str, Any] | None:
        """None for a run that has not started."""
        return read_versioned(self.result, record.FORMAT) if self.result.exists() else None

    def finished_result(self) -> dict[str, Any] | None:
        """None unless the run has finished. A damaged result counts as none: resuming writes it again."""
        try:
            result = self.read_result()
        except InputError:
            return None
        return result if result and result.get("status") == "finished" else None

    def status_now(self, result: Mapping[str, Any]) -> str:
        """The result's status; or "killed" if that is "running", and no process holds the folder's lock any more."""
        if result["status"] != "running":
            return str(result["status"])
        try:
            with filelock.FileLock(self.path / _LOCK, timeout=0):
                status = (self.read_result() or result)["status"]  # it may have ended since `result` was read
        except (filelock.Timeout, OSError):  # in a folder that cannot be written to, there is no telling
            return "running"
        return "killed" if status == "running" else "running"

    def mark_failed(self, cause: str) -> None:
        """For a run that could not say so itself. One that is finished, or still being written, is left alone."""
        with suppress(InputError, RunError), locked(self.path, wait=_LOOK_SECONDS):
            result = self.read_result() or {"format": record.FORMAT}
            if result.get("status") != "finished":
                self.write_result(result | {"status": "failed", "error": cause})
