"""Each task's own score over the seeds of a setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from perdure.analysis.statistics import Estimate
from perdure.metrics.summary import Score


class ScoredTask(NamedTuple):
    name: str
    metric: str


@dataclass
class TaskScores:
    untrained: Estimate
    final: Estimate


def pool(results: Sequence[Mapping[str, Any]]) -> dict[ScoredTask, TaskScores]:
    """The test scores of finished runs, matched by the task's name: a seed may change the order of the tasks."""
    untrained = [_by_task(result, result["untrained"]) for result in results]
    final = [_by_task(result, result["matrix"][-1]) for result in results]
    return {
        task: TaskScores(
            Estimate.of([run.get(task) for run in untrained]), Estimate.of([run.get(task) for run in final])
        )
        for task in dict.fromkeys(task for run in final for task in run)
    }


def _by_task(result: Mapping[str, Any], scores: Sequence[Score]) -> dict[ScoredTask, Score]:
    tasks = zip(result["tasks"], result["task_metrics"], scores, strict=True)
    return {ScoredTask(name, metric): score for name, metric, score in tasks}
