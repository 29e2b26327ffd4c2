"""The `train` config section."""

from dataclasses import dataclass

from perdure.system.errors import InputError, check_range


@dataclass
class Training:
    epochs: int = 3
    steps_per_task: int | None = None
    batch_size: int = 16
    accumulate: int = 1
    eval_batch_size: int = 64
    validate_every: int | None = None
    restore_best: bool = False
    keep_optimizer: bool = False
    open_ended: bool = False
    max_seconds: float | None = None
    group_by_length: bool = False
    pack: bool | None = None
    cache_prefix: bool = True
    patience: int | None = None
    equal_steps: bool = True
    auto_sees_earlier_tasks: bool = True

    def __post_init__(self) -> None:
        if self.pack is None:  # packed batches are random, so packing would overrule a wish to group by length
            self.pack = not self.group_by_length
        for name in (
            "epochs",
            "steps_per_task",
            "batch_size",
            "accumulate",
            "eval_batch_size",
            "validate_every",
            "patience",
        ):
            check_range(f"train.{name}", getattr(self, name), at_least=1)
        check_range("train.max_seconds", self.max_seconds, at_least=0)
        if self.max_seconds is not None and not self.open_ended:
            raise InputError("train.max_seconds is the limit of an open-ended run. Add train.open_ended=true.")
