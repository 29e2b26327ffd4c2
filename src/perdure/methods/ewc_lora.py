"""`method=ewc_lora`: EWC-LoRA (Zheng et al. 2026), a new adapter for each task, under a Fisher of the whole weight."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from perdure.extending import (
    Context,
    InputError,
    Need,
    Term,
    add_statistics,
    check_choice,
    check_range,
    measure_fisher,
    pad_to,
)
from perdure.lora import LoRALayer, lora_layers
from perdure.methods.fisher_method import checked_fisher
from perdure.methods.stacked import StackedAdapters, penalty_on_update, total


@dataclass(eq=False)
class EWCLoRA(StackedAdapters):
    """Adds λ/2·Σ F ⊙ ΔW², where ΔW = s·B·A [out, in] is the new update, and F the diagonal Fisher of the weight.

    At a task's end F ← γ·F + the task's Fisher. Heads are not protected.

    A layer with more than `max_entries` weights keeps only the sum of each row of F, and the sums of each column
    within groups of neighbouring rows. Each group is rebuilt as the one product of a column and a row that has those
    sums, as in Adafactor (Shazeer and Stern 2018). Unlike a truncated SVD, that is never negative.

    Args:
        strength: λ.
        gamma: γ, how much of the earlier tasks' Fisher is kept.
        labels: For the Fisher: "observed", as in its authors' code, or "sampled" from the model.
        max_rows: In the Fisher's pass. By default, all of the task's training rows.
        max_entries: About the most numbers that are kept of one layer's Fisher.
    """

    needs = StackedAdapters.needs | Need.TASK_PASS
    saved_attributes = (*StackedAdapters.saved_attributes, "fisher")
    regulariser = True
    keeps_architecture = True
    after_first_task = ("strength", "gamma")
    leaves_base_alone = True
    strength: float = 100.0
    gamma: float = 1.0
    labels: str = "observed"
    max_rows: int | None = None
    max_entries: int = 2**20

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("method.strength", self.strength, at_least=0)
        check_range("method.gamma", self.gamma, at_least=0, at_most=1)
        check_choice("method.labels", self.labels, ("sampled", "observed"))
        check_range("method.max_rows", self.max_rows, at_least=1)
        check_range("method.max_entries", self.max_entries, at_least=1)
        self.fisher: dict[str, Tensor] = {}  # "<layer>/rows" [groups, rows in each] and "<layer>/columns" [groups, in]

    def loss_terms(self, context: Context, batch: object) -> dict[str, Term]:
        layers = lora_layers(context.network).items() if self.fisher else ()
        return {"penalty": self.strength / 2 * total([self._distance(path, layer) for path, layer in layers])}

    def _distance(self, path: str, layer: LoRALayer) -> Tensor:
        """Σ F ⊙ ΔW²."""
        fisher = self._whole_fisher(path)[: layer.out_features]
        return penalty_on_update(layer, lambda update: 2 * fisher.mul_(update), degree=2)

    def end_task(self, context: Context) -> None:
        batches, sampled = context.task_batches(self.max_rows), self.labels == "sampled"
        sums = checked_fisher(measure_fisher(context, batches, "product", sampled, compress=self._grouped), context)
        means = {key: value / sums["examples"] for key, value in sums.items() if key.endswith(("/rows", "/columns"))}
        self.fisher = add_statistics(self.fisher, means, self.gamma)

    # The paper keeps all of F. The next two keep it in groups of rows, of which a small layer has one for each row.

    def _grouped(self, fisher: Tensor) -> dict[str, Tensor]:
        outputs, inputs = fisher.shape
        size = math.ceil(outputs / max(1, self.max_entries // inputs))
        groups = pad_to(fisher, (size * math.ceil(outputs / size), inputs)).view(-1, size, inputs)
        return {"rows": groups.sum(2), "columns": groups.sum(1)}

    def _whole_fisher(self, path: str) -> Tensor:
        rows, columns = self.fisher[f"{path}/rows"], self.fisher[f"{path}/columns"]
        shares = (rows / rows.sum(1, keepdim=True)).nan_to_num()
        return (shares[:, :, None] * columns[:, None, :]).flatten(0, 1)

    def _further_bytes(self, network: nn.Module) -> int:
        layers = lora_layers(network).values()
        return 4 * sum(min(layer.in_features * layer.out_features, self.max_entries) for layer in layers)

    def state_dict(self) -> dict[str, object]:
        return super().state_dict() | {"max_entries": self.max_entries}

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        if state_dict["max_entries"] != self.max_entries:
            raise InputError(f"The saved Fisher is for method.max_entries={state_dict['max_entries']}. Keep that.")
        super().load_state_dict(state_dict)
