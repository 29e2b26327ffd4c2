"""Where new capacity would be worth most, and in which directions.

The model grows in every place at once, and for a few steps only the new entries train, which moves them by Δθ. That
lowers the training objective by about −g·Δθ, with g its gradient half way there; if the objective is quadratic, by
exactly that. This is a sum over entries, so each place has its own share. The objective includes the method's penalty,
so a share is what the place gains on this task, less what the stored curvature says that it costs the earlier ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from perdure.growth.additions import Addition
from perdure.growth.freezing import HeldEntries
from perdure.training.context import Context
from perdure.training.loop import StepParticipant

#: The places that are chosen have at least this share of the gain of all.
COVERED_GAIN = 0.5


@dataclass
class Finding:
    """What the survey says of one place."""

    gain: float
    parameters: int
    #: For each of the place's additions, how far the entries of its parameter moved.
    moves: list[Tensor]


class Survey(StepParticipant):
    """It takes two fits: one with `learning()`, and then one with `measuring()`, whose batches have not shaped Δθ."""

    def __init__(self, network: nn.Module, additions: Mapping[str, Sequence[Addition]]) -> None:
        """`additions` are by place."""
        self._additions = additions
        self._live = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        self._first = {one.name: self._live[one.name].detach().clone() for own in additions.values() for one in own}
        self._moves: dict[str, Tensor] = {}
        self._gradients = {name: torch.zeros_like(value) for name, value in self._first.items()}
        self._steps = 0

    def learning(self) -> list[StepParticipant]:
        old = {parameter: torch.ones_like(parameter, dtype=torch.bool) for parameter in self._live.values()}
        for addition in (one for own in self._additions.values() for one in own):
            parameter = self._live[addition.name]
            old[parameter] &= ~addition.mask(parameter)
        return [HeldEntries(old)]

    @torch.no_grad()
    def measuring(self) -> list[StepParticipant]:
        for name, first in self._first.items():
            self._moves[name] = (self._live[name] - first).nan_to_num(0, 0, 0)
            self._live[name].copy_(first + self._moves[name] / 2)
        return [self, HeldEntries({p: torch.ones((), dtype=torch.bool, device=p.device) for p in self._live.values()})]

    def transform_gradients(self, context: Context) -> None:
        self._steps += 1
        for name, total in self._gradients.items():
            if (gradient := self._live[name].grad) is not None:
                total += gradient.nan_to_num(0, 0, 0)

    def findings(self) -> dict[str, Finding]:
        shares = {name: -self._gradients[name] * move / max(1, self._steps) for name, move in self._moves.items()}
        found = {}
        for place, additions in self._additions.items():
            gains = [shares[one.name][one.mask(shares[one.name])] for one in additions]
            moves = [self._moves[one.name] for one in additions]
            found[place] = Finding(sum(float(own.sum()) for own in gains), sum(map(len, gains)), moves)
        return found


def best_places(findings: Mapping[str, Finding], only_one: bool) -> list[str]:
    """Those that gain most for each parameter, until they have `COVERED_GAIN` of all gains; or the one with the most.

    They keep the order of `findings`. If no place gains, it is the one that loses least.
    """
    gaining = {place: finding for place, finding in findings.items() if finding.gain > 0}
    if only_one or not gaining:
        return [max(findings, key=lambda place: findings[place].gain)]
    wanted, chosen = COVERED_GAIN * sum(finding.gain for finding in gaining.values()), set[str]()
    for place in sorted(gaining, key=lambda place: -gaining[place].gain / gaining[place].parameters):
        if wanted > 0:
            chosen.add(place)
            wanted -= gaining[place].gain
    return [place for place in findings if place in chosen]
