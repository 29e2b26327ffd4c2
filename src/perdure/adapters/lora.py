"""`adapter=lora`: a low-rank update to some linear layers or convolutions of a frozen model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from perdure.adapters.base import Adapter
from perdure.lora.inject import inject
from perdure.lora.layer import check_settings
from perdure.lora.peft_reader import attach, read_adapter
from perdure.system.errors import InputError
from perdure.system.warning_log import warn


@dataclass
class LoRA(Adapter):
    leaves_base_alone = True
    starts_as_identity = True
    rank: int = 8
    alpha: float = 16.0
    dropout: float = 0.0
    rslora: bool = False
    targets: str | list[str] | None = None
    init: str | None = None

    def __post_init__(self) -> None:
        check_settings(self.rank, self.alpha, self.dropout)
        if isinstance(self.targets, dict):
            raise InputError("adapter.targets must be a name or a list of names, such as [query,value].")
        if self.targets is not None and self.init is not None:
            raise InputError("adapter.init brings its own targets, ranks and scales. Leave adapter.targets unset.")
        if self.targets is not None:
            self.targets = list(map(str, self.targets if isinstance(self.targets, list) else [self.targets]))

    def apply(self, backbone: nn.Module, default_targets: Sequence[str]) -> None:
        if self.init is not None:
            unplaced = attach(backbone, read_adapter(Path(self.init), self.alpha), self.dropout)
            if unplaced:
                warn("%s also holds %s, which is not used: heads start anew.", self.init, unplaced[0])
            return
        if self.targets is None and not default_targets:
            raise InputError("No default LoRA targets are known for this model. Set adapter.targets, or adapter=none.")
        targets = default_targets if self.targets is None else self.targets
        inject(backbone, targets, self.rank, self.alpha, self.dropout, self.rslora)
