"""`method=ewc_pp`: EWC++ (Chaudhry et al. 2018), whose Fisher is a moving average kept during training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from torch import Tensor, nn

from perdure.extending import Change, Context, InputError, RunError, Term, add_statistics, check_range, warn
from perdure.methods.fisher_method import FisherMethod

_ROWS_OF_A_PASS = 1000  # about as many as the moving average holds at its default decay


@dataclass(eq=False)
class EWCPlusPlus(FisherMethod):
    """Every `every` steps it measures the step's examples, and older measurements fade by `decay` per example.

    Sums and counts fade alike, so their ratio needs no bias correction. At a task's end, F ← γ·F + that ratio.

    Args:
        strength: λ, the weight of the penalty.
        space: "kronecker", "product" or "factors": what the Fisher of a LoRA layer is over.
        labels: For the Fisher: "sampled" from the model, or "observed".
        directions: How many eigenvectors of each Kronecker factor are kept.
        curvature: What the Fisher guards: the likelihood of the "labels", or the backbone's "features".
        gamma: γ, how much of the earlier tasks' Fisher is kept.
        decay: Of the moving average, for each example that is measured.
        every: The steps between two measurements.
    """

    saved_attributes = ("running",)
    after_first_task = ("strength", "gamma")
    leaves_base_alone = True
    gamma: float = 1.0
    decay: float = 0.999
    every: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("method.gamma", self.gamma, at_least=0, at_most=1)
        check_range("method.decay", self.decay, above=0, at_most=1)
        check_range("method.every", self.every, at_least=1)
        self.running: dict[str, Tensor] = {}
        self._steps = 0  # taken in this task
        self._batches: list[object] = []  # of the step under way, if it is to be measured

    def loss_terms(self, context: Context, batch: object) -> dict[str, Term]:
        if self._steps % self.every == 0:
            self._batches.append(batch)
        return super().loss_terms(context, batch)

    def after_step(self, context: Context) -> None:
        batches, self._batches = self._batches, []
        if not context.step.skipped:
            self._steps += 1
            if batches and (sums := self._measure(context, batches)):
                self.running = add_statistics(self.running, sums, self.decay ** float(sums["examples"]))

    def after_growth(self, context: Context, change: Change) -> None:
        # The average starts again: the old one knows nothing of the new weights, and would dilute theirs.
        super().after_growth(context, change)
        self.running, self._steps = {}, 0

    def end_task(self, context: Context) -> None:
        if self.running:
            self._consolidate(context, self.running, self.gamma)
        elif context.task_step:  # such as a task that ends on the weights which a growth began with
            self._consolidate_by_a_pass(context)
        self.running, self._steps = {}, 0

    def _consolidate_by_a_pass(self, context: Context) -> None:
        try:
            batches = context.task_batches(_ROWS_OF_A_PASS)
        except RunError:  # a stream has no pass, and must go on serving
            warn("No example of '%s' has given a Fisher, so the earlier penalty stays as it is.", context.task_name)
        else:
            self._consolidate(context, self._measure(context, batches), self.gamma)

    def state_dict(self) -> dict[str, object]:
        return super().state_dict() | {"steps": self._steps}

    def load_state_dict(self, state_dict: dict[str, object]) -> None:
        super().load_state_dict(state_dict)
        self._steps, self._batches = cast(int, state_dict["steps"]), []

    def take_over(self, network: nn.Module, own: dict[str, object], others: Sequence[dict[str, object]]) -> None:
        # It takes any method's Fisher. One of another space can become a diagonal one, and nothing else.
        fishers = ({key: one[key] for key in ("space", "terms")} for one in others if one.keys() >= {"space", "terms"})
        state = self.state_dict() | (own or next(fishers, {}))
        if self.space not in (state["space"], "factors"):
            raise InputError(
                f"The stored Fisher is for method.space={state['space']}, and can become only one for factors."
            )
        self.load_state_dict(state | {"space": self.space})
        self.move_to(next(network.parameters()).device)
        if state["space"] != self.space:
            if self.running:
                self.elastic.consolidate(network, self.running, self.gamma, self.directions)
            self.elastic.to_factors(network)
            self.running, self._steps = {}, 0

    def artifacts_so_far(self, network: nn.Module) -> dict[str, dict[str, Tensor]]:
        term = replace(self.elastic.terms[-1])
        if self.running:
            term.consolidate(network, self.running, self.gamma, self.directions)
        return {"fisher": term.fisher}
