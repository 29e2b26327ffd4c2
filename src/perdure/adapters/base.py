"""The interface of the `adapter` config group."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import nn


class Adapter(ABC):
    """Decides which weights of the backbone train, and adds any of its own. Subclass it as a dataclass of settings.

    A run stores every tensor that the adapter adds or trains. To load them, it calls `apply` on the base again.

    Attributes:
        leaves_base_alone: A promise that its `begin_task` changes nothing that is frozen, and that a frozen part's
            outputs depend only on that part's inputs and `state_dict`. A run then caches them. It is not inherited.
        starts_as_identity: A promise that a new adapter changes no output, whatever its settings. The jobs of a sweep
            over those settings then score the untrained model once. It is not inherited.
    """

    leaves_base_alone: ClassVar[bool] = False
    starts_as_identity: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A subclass may break what its parent has promised, so it must make each promise itself.
        cls.leaves_base_alone = vars(cls).get("leaves_base_alone", False)
        cls.starts_as_identity = vars(cls).get("starts_as_identity", False)

    @abstractmethod
    def apply(self, backbone: nn.Module, default_targets: Sequence[str]) -> None:
        """Change the backbone in place, so that exactly the weights that should train require gradients.

        Args:
            backbone: The model without its heads. It may be on the meta device, when only its structure is checked.
            default_targets: The ends of the paths of the layers that are usually adapted in this architecture.
        """

    def begin_task(self, backbone: nn.Module, tasks: range, all_tasks: int) -> None:
        """Before a task's first step, after the method's `begin_task`, if the backbone trains. Not in a stream.

        Args:
            backbone: The model without its heads.
            tasks: The position of the task, or of all that are trained at once.
            all_tasks: How many the run has.
        """

    def merge(self, backbone: nn.Module) -> None:
        """Fold the adapter into the base's weights and remove its modules, for `perdure export --merged`.

        Args:
            backbone: The trained model. Any LoRA layers in it have been merged already.
        """


@dataclass
class NoAdapter(Adapter):
    """`adapter=none`: all weights train."""

    leaves_base_alone = True
    starts_as_identity = True

    def apply(self, backbone: nn.Module, default_targets: Sequence[str]) -> None:
        backbone.requires_grad_(True)
