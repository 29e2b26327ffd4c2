"""Scoring a split whose rows each get the adapter, the heads and the prompt of the task that the router chooses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from perdure.evaluation.scoring import Measure, Scorer
from perdure.routing.features import prompted_as, rows_prompted_as
from perdure.routing.router import Router
from perdure.tasks.sequence import Task, TaskSequence, TaskView


class RoutedScorer(Scorer):
    """It sorts the rows by their adapter, so that each is scored exactly as that task's own rows are, on any model."""

    def __init__(
        self,
        plain: Scorer,
        router: Router,
        sequence: TaskSequence,
        serving: Callable[[str], AbstractContextManager[Any]],
    ) -> None:
        """Within `serving(task)`, that task's weights are in place."""
        super().__init__(plain.network, plain.hardware, plain.batch_size)
        self._router, self._sequence, self._serving = router, sequence, serving

    def routing_accuracy(self, view: TaskView, split: str) -> float:
        own = [task.name for task in self._sequence.tasks].index(view.task.name)
        return float((self._router.choices_for_split(self, view.task, split) == own).mean())

    def _totals(
        self, view: TaskView, split: str, measure: Measure, as_trained: bool, order: np.ndarray | None = None
    ) -> np.ndarray:
        order = np.concatenate(self.batches(view.task.splits[split], order))
        choices, totals = self._router.choices_for_split(self, view.task, split)[order], np.zeros(2)
        for position in np.unique(choices):
            chosen = self._sequence.tasks[position]
            with self._serving(chosen.name):
                as_chosen = self._view_as(chosen, view, split)
                totals += super()._totals(as_chosen, split, measure, as_trained, order[choices == position])
        return totals

    def _view_as(self, chosen: Task, view: TaskView, split: str) -> TaskView:
        """The rows of `view`, with their own right answers, as if they were the `chosen` task's."""
        task = view.task
        if self.network.generative:
            rows = rows_prompted_as(task.splits[split], task.kind, chosen.kind, self.network)
            return TaskView(replace(task, kind=prompted_as(task.kind, chosen.kind), splits={split: rows}))
        if self._sequence.scenario == "domain":  # each adapter has its own copy of the shared head
            return view
        # A label that the chosen head lacks is numbered after its outputs, so that no prediction can equal it.
        own = self._sequence.view_through(chosen, [chosen.name])
        labels = [*own.labels, *(label for label in task.labels if label not in own.labels)]
        column = {label: at for at, label in enumerate(labels)}
        return replace(own, task=task, labels=labels, columns=torch.tensor([column[label] for label in task.labels]))
