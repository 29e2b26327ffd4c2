"""What an update checks without `gate.path`: whether its rows contradict the model that they are to update.

No earlier row is left to score, and wrong labels that are consistent are learned as well as right ones, so the
update's own test rows show nothing. But the model can be asked about the new rows of labels that it knows.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from perdure.building.components import load_tasks
from perdure.building.config import RunConfig
from perdure.inference.file_scores import FileScores, score_file
from perdure.inference.model import TrainedModel
from perdure.metrics.by_label import micro_f1
from perdure.metrics.summary import mean_of_all
from perdure.storage.folder import RunFolder
from perdure.system.errors import Refused
from perdure.system.seeding import numpy_stream
from perdure.tasks.task_data import TaskData

_MOST_ROWS = 256
_STANDARD_ERRORS = 3  # by which the agreement must lie under half of the run's own score
_UNCHECKED = "There is no gate.path, so nothing has checked whether earlier answers got worse."


def check_agreement(run: RunFolder, load_model: Callable[[], TrainedModel], config: RunConfig) -> str:
    """Raises Refused if the run's model gets less than half as much of the new rows right as of its own test rows.

    Otherwise it returns the warning that the update is to carry.
    """
    usual = _usual_score(run)
    if config.gate.max_drop >= usual or config.method.adapter_per_task:
        return _UNCHECKED
    samples = [_of_known_labels(task, config.learned.labels) for task in load_tasks(config) if task.labels]
    if not (samples := [sample for sample in samples if len(sample.test)]):
        return _UNCHECKED
    model, found = load_model(), []
    for sample in samples:
        scores = score_file(model, sample, config.former_labels, model.tasks[-1])
        agreement = micro_f1(list(scores.on_labels(scores.known).values()))
        found.append(f"{agreement:.0%} of {len(sample.test):,} rows of '{sample.name}' whose labels it knew")
        at_most = agreement + _STANDARD_ERRORS * 0.5 / math.sqrt(len(sample.test))
        if at_most < min(usual / 2, usual - config.gate.max_drop):
            raise Refused(
                f"The update is refused, and nothing was trained. The model agrees with only {found[-1]}, against "
                f"{usual:.0%} of its own test rows: it takes {_commonest_confusions(scores)}. Check the labels. If "
                "they are right, as in a file of corrections, let rows of your own judge the update with "
                "gate.path=FILE, or let it through unchecked with gate.max_drop=1."
            )
    return f"{_UNCHECKED} Before the update, the model agreed with {' and '.join(found)}."


def _usual_score(run: RunFolder) -> float:
    """The mean of each task's last test score."""
    result = run.read_result() or {}
    by_task = ([score for score in column if score is not None] for column in zip(*result["matrix"], strict=True))
    return mean_of_all([scores[-1] for scores in by_task if scores]) or 0.0


def _of_known_labels(task: TaskData, known: Collection[str]) -> TaskData:
    """With a sample of those of its training rows as its test rows."""
    is_known, targets = np.isin(task.labels, list(known)), task.train.targets.numpy()
    usable = is_known[targets] if targets.ndim == 1 else (targets[:, is_known] > 0).any(1)
    sample = numpy_stream(0, "agreement").permutation(np.flatnonzero(usable))[:_MOST_ROWS]
    return replace(task, test=task.train.select(np.sort(sample)))


def _commonest_confusions(scores: FileScores) -> str:
    wrong = Counter((repr(one.target), repr(one.prediction)) for one in scores.answers.values() if one.score < 1)
    return ", ".join(f"{true} for {given} ({count:,})" for (true, given), count in wrong.most_common(3))
