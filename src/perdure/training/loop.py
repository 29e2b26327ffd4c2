"""The training step, and the order of all who take part in it. Runs, trials, `fit_task` and online learning share it.

`take_step` gives the order of the phases, and `in_order` that of the participants within each. Online learning calls
`take_step`. Under a Trainer, Lightning must make the backward pass and the optimiser's step, for DDP and accumulation.
There `lightning.step_callback` calls each phase from the hook that Lightning has at that place.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from perdure.data.rows import Batch
from perdure.tasks.pool import Mixture
from perdure.training.context import Context
from perdure.training.network_context import NetworkContext
from perdure.training.optimizers import note_rates_used
from perdure.training.step import Term

Other = TypeVar("Other")


class StepParticipant:
    """Whatever takes part in a step: a method, the replay buffer, the guard or the log."""

    def loss_terms(self, context: Context, batch: object) -> Mapping[str, Term]:
        """Give the terms to add to the loss of a batch. Called before its forward pass.

        Args:
            context: The model and the task.
            batch: The training batch. A step has several if gradients are accumulated.

        Returns:
            Each term by the name that it is logged under.
        """
        return {}

    def transform_gradients(self, context: Context) -> None:
        """Read or change the parameters' `.grad`, once for each step.

        The gradients are those of all terms, averaged over the ranks. The guard clips them afterwards.

        Args:
            context: The model and the task.
        """

    def after_step(self, context: Context) -> None:
        """The optimiser has stepped. Learn nothing from the step if `context.step.skipped`.

        Args:
            context: The model and the task.
        """


def in_order(
    method: StepParticipant,
    guard: StepParticipant | None,
    *,
    frozen: Sequence[StepParticipant] = (),
    logs: Sequence[StepParticipant] = (),
    callbacks: Sequence[Other] = (),
    observers: Sequence[StepParticipant] = (),
) -> list[StepParticipant | Other]:
    """The participants in the order in which each phase of a step calls them.

    Args:
        frozen: Those that hold some weights still. They are first, so that the method never sees these weights move.
        logs: Those that count the step. They are before the guard, whose `after_step` may end training.
        callbacks: Any others that may change gradients. They are before the guard, which has the last word on those.
        observers: Those that validate or save. They are last, so that they see a step that has wholly ended.
    """
    guards = [] if guard is None else [guard]
    return [*frozen, method, _Rehearsal(), *logs, *callbacks, *guards, *observers]


def take_step(context: NetworkContext, participants: Sequence[StepParticipant], batch: Batch | Mixture) -> None:
    """One optimiser step on one batch."""
    context.step_loss.begin_step(context.task_step)
    add_terms(context, participants, batch)  # penalties, and the loss of rehearsed rows
    loss = context.training_loss(batch)  # the objective's, plus those terms
    loss.backward()
    transform_gradients(context, participants)  # ends with the guard, which clips them, or drops them to skip the step
    context.optimizer.step()
    context.optimizer.zero_grad()
    note_rates_used(context.optimizer)
    end_step(context, participants)


def add_terms(context: Context, participants: Iterable[StepParticipant], batch: object) -> None:
    for participant in participants:
        context.step_loss.add_terms(participant.loss_terms(context, batch))


def transform_gradients(context: Context, participants: Iterable[StepParticipant]) -> None:
    for participant in participants:
        participant.transform_gradients(context)


def end_step(context: Context, participants: Iterable[StepParticipant]) -> None:
    for participant in participants:
        participant.after_step(context)


class _Rehearsal(StepParticipant):
    """The replay buffer's part in a step: the loss of rows that are drawn from it."""

    def loss_terms(self, context: Context, batch: object) -> dict[str, Term]:
        buffer = context.buffer
        if not (len(buffer) and buffer.rehearsal.weight):
            return {}
        return {"replay": buffer.rehearse(batch, "replay", buffer.rehearsal.weight)}
