"""Merging the trained weights of several tasks that all began from the same ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from perdure.lora.peft_format import Update
from perdure.merging.importance import importance
from perdure.merging.low_rank import Truncation, cut_factors, relative_error
from perdure.merging.rules import MergeRule, mean

Weights = Mapping[str, Tensor]


def merge_weights(
    rule: MergeRule,
    first: Weights,
    learned: Mapping[str, Weights],
    scales: Mapping[str, float],
    fishers: Mapping[str, Weights],
) -> tuple[dict[str, Tensor], float | None]:
    """Merge how far each task moved its LoRA layers from the first weights. Every other tensor is averaged.

    Args:
        rule: How the updates are merged.
        first: The weights that every task began from. An update that they hold themselves is added back.
        learned: The weights that each task ended with, by its name.
        scales: Of each LoRA layer, by its path.
        fishers: Each task's Kronecker Fisher, for the rule "fisher".

    Returns:
        The merged weights, and the relative error of any truncation.
    """
    shares = [1.0] * len(learned) if rule.name == "slerp" else rule.coefficients(len(learned))
    others = [name for name in first if not name.endswith((".lora_A", ".lora_B"))]
    merged = {name: mean([weights[name] for weights in learned.values()], shares) for name in others}
    cuts = []
    for path, own_scale in scales.items():
        moves = [_move(first, weights, path, own_scale) for weights in learned.values()]
        cuts.append(_merge_layer(rule, path, moves, fishers))
        a, b, scale = cuts[-1].update
        if first[f"{path}.lora_B"].any():
            a = torch.cat([first[f"{path}.lora_A"], a])
            b = torch.cat([first[f"{path}.lora_B"] * (own_scale / scale), b], dim=1)
        merged |= {f"{path}.lora_A": a, f"{path}.lora_B": b * (scale / own_scale)}
    return merged, relative_error(cuts)


def _merge_layer(rule: MergeRule, path: str, moves: Sequence[Update], fishers: Mapping[str, Weights]) -> Truncation:
    if rule.name == "slerp":  # it takes two at a time: the merge so far, and the next task
        folded = moves[0]
        for count, move in enumerate(moves[1:], start=2):
            step = replace(rule, t=1 / count if rule.t is None else rule.t, rank=None).merge(path, [folded, move])
            assert step is not None
            folded = step.update
        return cut_factors(folded, rule.rank)
    importances = [
        importance(fisher, fisher.__getitem__, path, move, f"Task '{task}'")
        for (task, fisher), move in zip(fishers.items(), moves, strict=False)
    ]
    cut = rule.merge(path.removeprefix("backbone."), moves, importances)
    assert cut is not None, "every weight is above zero"
    return cut


def _move(start: Weights, end: Weights, path: str, scale: float) -> Update:
    (first_a, first_b), (a, b) = ((weights[f"{path}.lora_A"], weights[f"{path}.lora_B"]) for weights in (start, end))
    if not first_b.any():
        return Update(a, b, scale)
    return Update(torch.cat([a, first_a]), torch.cat([b, -first_b], dim=1), scale)
