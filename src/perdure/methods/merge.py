"""`method=merge`: an adapter for each task, all folded into one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from perdure.errors import InputError, check_range
from perdure.lora import lora_layers
from perdure.lora.peft_format import Update
from perdure.merging.importance import importance
from perdure.merging.low_rank import Cut, cut_factors, relative_error
from perdure.merging.rules import Rule, mean
from perdure.methods.per_task import PerTask, task_fisher
from perdure.training import state
from perdure.training.module import TaskModule
from perdure.training.tensor_tree import Settled
from perdure.warning_log import warn


@dataclass(eq=False)
class Merge(PerTask):
    """After each task the model is the merge of all tasks' adapters so far, by one of `merging.rules`.

    What is merged is how far each task moved from the first weights. Those are added back if they hold an update
    of their own, as after `adapter.init` or `init_from`.
    """

    rule: str = "average"
    weights: Any = None  # a number for all tasks, or a list with one for each
    density: float | None = None
    t: float | None = None
    rank: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        listed = self.weights if self.weights is None or isinstance(self.weights, list) else [self.weights]
        for weight in listed or ():
            if type(weight) not in (int, float):
                raise InputError(f"method.weights={self.weights} must be a number, or a list with one for each task.")
            check_range("method.weights", weight, above=0)
        self._rule = Rule(self.rule, listed, self.density, self.t, self.rank)
        self._rule.check("method.", "method.rule")
        self.fishers: dict[str, dict[str, Tensor]] = {}
        self.merged: dict[str, Tensor] = {}

    def check(self, network: nn.Module) -> None:
        if not lora_layers(network):
            raise InputError("method=merge cannot work with adapter=none. Use adapter=lora.")

    def check_tasks(self, tasks: int) -> None:
        if isinstance(self.weights, list) and len(self.weights) < tasks:
            raise InputError(f"method.weights has {len(self.weights)} numbers for {tasks} tasks. Give one for each.")

    def on_task_start(self, learner: TaskModule) -> None:
        super().on_task_start(learner)
        self.merged = self.merged or self.first

    def on_task_end(self, learner: TaskModule) -> None:
        super().on_task_end(learner)
        if self.rule == "fisher":
            self.fishers[learner.task_name] = Settled(task_fisher(learner))
        rule = self._rule
        if self.weights is not None:
            positions = range(learner.stage.tasks.stop - len(self.learned), learner.stage.tasks.stop)
            listed = isinstance(self.weights, list)
            rule = replace(rule, weights=[self.weights[at] if listed else self.weights for at in positions])
        shares = [1.0] * len(self.learned) if self.rule == "slerp" else rule.coefficients(len(self.learned))
        self.merged = {
            name: mean([weights[name] for weights in self.learned.values()], shares)
            for name in self.first
            if not name.endswith((".lora_A", ".lora_B"))
        }
        cuts = []
        for path, layer in lora_layers(learner.network).items():
            cuts.append(self._merge(rule, path, layer.scale))
            a, b, scale = cuts[-1].update
            if self.first[f"{path}.lora_B"].any():
                a = torch.cat([self.first[f"{path}.lora_A"], a])
                b = torch.cat([self.first[f"{path}.lora_B"] * (layer.scale / scale), b], dim=1)
            self.merged |= {f"{path}.lora_A": a, f"{path}.lora_B": b * (scale / layer.scale)}
        if (error := relative_error(cuts)) is not None and error > 1e-5:
            warn("The merge after '%s' is truncated, with a relative error of %.3g.", learner.task_name, error)
        self.put(learner, self.merged)

    def _merge(self, rule: Rule, path: str, scale: float) -> Cut:
        moves = [_move(self.first, weights, path, scale) for weights in self.learned.values()]
        if self.rule == "slerp":  # it takes two at a time: the merge so far, and the next task
            folded = moves[0]
            for count, move in enumerate(moves[1:], start=2):
                step = replace(rule, t=1 / count if self.t is None else self.t, rank=None).merge(path, [folded, move])
                assert step is not None
                folded = step.update
            return cut_factors(folded, self.rank)
        importances = [
            importance(fisher, fisher.__getitem__, path, move, f"Task '{task}'")
            for (task, fisher), move in zip(self.fishers.items(), moves, strict=False)
        ]
        cut = rule.merge(path.removeprefix("backbone."), moves, importances)
        assert cut is not None, "every weight is above zero"
        return cut

    @contextmanager
    def serving(self, learner: TaskModule, task: str) -> Iterator[bool]:
        """Within a task too, the model that counts is the merge."""
        with state.borrowed_weights(learner.network, self.merged):
            yield True

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"fishers": dict(self.fishers), "merged": self.merged}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.fishers, self.merged = state_dict["fishers"], state_dict["merged"]
        if self.rule != "fisher":
            self.fishers = {}
        elif self.fishers.keys() != self.learned.keys():
            raise InputError("init_from measured no Fisher for its tasks, so method.rule cannot change to fisher.")


def _move(start: Mapping[str, Tensor], end: Mapping[str, Tensor], path: str, scale: float) -> Update:
    (first_a, first_b), (a, b) = ((weights[f"{path}.lora_A"], weights[f"{path}.lora_B"]) for weights in (start, end))
    if not first_b.any():
        return Update(a, b, scale)
    return Update(torch.cat([a, first_a]), torch.cat([b, -first_b], dim=1), scale)
