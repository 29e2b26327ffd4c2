"""`method=replay`: experience replay (Chaudhry et al. 2019), which is rehearsal and nothing else."""

from dataclasses import dataclass
from typing import ClassVar

from perdure.errors import InputError, check_range
from perdure.methods.base import Method
from perdure.methods.rehearsal import Rehearsal, ReplaySettings


@dataclass(eq=False)
class Replay(Method):
    """`strength` weighs the loss on the buffer's rows against that on the task's."""

    after_first_task: ClassVar[tuple[str, ...]] = ("strength",)
    strength: float = 1.0

    def __post_init__(self) -> None:
        check_range("method.strength", self.strength, at_least=0)

    def rehearsal(self, settings: ReplaySettings) -> Rehearsal:
        if not settings.size:
            raise InputError("method=replay needs a buffer, and replay.size is 0. Raise it, or use method=finetune.")
        return Rehearsal(settings, self.strength)
