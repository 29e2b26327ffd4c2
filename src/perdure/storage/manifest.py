"""`perdure.json`: all that it takes to use an adapter's folder, beside its tensors."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from perdure.storage.files import read_versioned, to_json
from perdure.system.errors import InputError

MANIFEST_FILE = "perdure.json"
SHARED_HEAD = "shared"  # the name of the one head of the domain scenario
FORMAT = 3  # which adds fields to `tasks` and `shape`, without which an earlier release would read rows wrongly


@dataclass
class HeadEntry:
    name: str
    #: What its tensors' names begin with in `heads.safetensors`. None where the backbone's output layer is the head.
    tensors: str | None
    labels: list[str]


@dataclass
class AdapterManifest:
    after: str  # the last task that was learned
    adapter_per_task: bool
    scenario: str
    heads: list[HeadEntry]
    tasks: list[dict[str, Any]]  # each task's `Task.description`
    shape: dict[str, Any]  # of the data, as the fields of a `DataShape`
    growth: list[dict[str, Any]]
    scales: dict[str, float]  # of each LoRA layer, if the folder is not in PEFT's format
    base: str  # the base model's fingerprint
    beyond_peft: list[str]  # the adapted layers that PEFT would refuse or ignore
    #: The base's tensors that training changed beside LoRA. None in format 1, which neither noted nor stored them.
    changed_base: list[str] | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        content = read_versioned(folder / MANIFEST_FILE, FORMAT)
        del content["format"]
        try:
            content["heads"] = [HeadEntry(**head) for head in content["heads"]]
            return cls(**content)
        except (KeyError, TypeError) as error:
            raise InputError(f"{folder / MANIFEST_FILE} is damaged: {type(error).__name__} {error}.") from None

    def to_json(self) -> str:
        return to_json({"format": FORMAT, **vars(self), "heads": list(map(asdict, self.heads))})
