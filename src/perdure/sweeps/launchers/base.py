"""The `hydra/launcher` group, which decides where jobs run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from perdure.sweeps.manifest import Planned, SweepJob
from perdure.system.errors import check_range


@dataclass(kw_only=True)
class Launcher(ABC):
    """Starts and stops jobs. A job's folder says how it went; a launcher only adds why it died, if it could not."""

    stall_seconds: float | None = 3600.0
    stop_seconds: float = 30.0
    #: How many jobs a search should keep going at once. It is no setting: `prepare` may work it out.
    capacity = 4

    def __post_init__(self) -> None:
        check_range("hydra.launcher.stall_seconds", self.stall_seconds, above=0)
        check_range("hydra.launcher.stop_seconds", self.stop_seconds, above=0)

    def prepare(self, jobs: Sequence[Planned], gpus: int, open_ended: bool) -> None:
        """Raise InputError if these jobs cannot run here. `gpus` is how many this machine's PyTorch sees."""

    @abstractmethod
    def submit(self, jobs: Sequence[SweepJob]) -> None: ...

    @abstractmethod
    def poll(self, timeout: float) -> dict[str, str]:
        """Wait for jobs to end, at most `timeout` seconds. Returns how each ended, by name."""

    @abstractmethod
    def running(self) -> set[str]:
        """The names of the jobs that have started and not ended."""

    @abstractmethod
    def stop(self) -> None:
        """Ask every job to save and end, and start no more. `poll` goes on reporting them as they end."""

    def close(self) -> None:
        """The sweep's process is about to end. Kill the jobs that are left, where that is the launcher's to do."""
