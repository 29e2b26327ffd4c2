"""Scoring a trained model again, on the rows that its run was scored on."""

from dataclasses import replace
from typing import Any

from perdure.building import components
from perdure.building.config import RunConfig
from perdure.evaluation.probes.reading import read_probes
from perdure.evaluation.probes.suite import ProbeSuite
from perdure.inference.loading import adapter_after
from perdure.inference.model import TrainedModel
from perdure.metrics.classes import Confusions, macro_f1, seen_accuracies
from perdure.metrics.summary import Score, mean_of_all, metric_name
from perdure.runs.scores import confusions_of
from perdure.state.adapter_folder import AdapterFolder
from perdure.storage.folder import RunFolder
from perdure.system.errors import InputError
from perdure.tasks.sequence import Task
from perdure.tasks.task_data import TaskData

_SPLITS = ("test", "validation")


def evaluate(model: TrainedModel, folder: RunFolder, config: RunConfig, after: str | None) -> dict[str, Any]:
    """Score every task that the run had learned by `after`. A task without a head or without data gets None."""
    result = folder.read_result() or {}
    data = {task.name: task for task in components.load_tasks(config)}
    # The run's own description of each task, so that another adapter meets the same prompts.
    tasks = AdapterFolder.read(adapter_after(folder, after)).sequence.tasks
    scores: dict[str, list[Score]] = {split: [] for split in _SPLITS}
    confusions: dict[str, list[Confusions]] = {split: [] for split in _SPLITS}
    classes = [label for task in tasks for label in task.labels] if config.benchmark.scenario == "class" else []
    for task in tasks:
        if task.name not in result["environment"]["data"]:  # it was learned online, and no data set has it
            for row in scores.values():
                row.append(None)
            continue
        found = data.get(task.name) or components.look_up(config, task.name)
        if found is None or found.fingerprint != result["environment"]["data"][task.name]:
            raise InputError(f"The data of task '{task.name}' has changed since the run, so scores would not compare.")
        model.serve(task.name)
        view = _view(model, task.with_rows(found, model.network, _SPLITS))
        for split, row in scores.items():
            if view is None or not classes:
                row.append(None if view is None else model.scorer.score(view, split))
                continue
            score, answers = model.scorer.score_with_answers(view, split)
            row.append(score)
            confusions[split].append(confusions_of(answers.values(), classes, found.unsampled_rows.get(split)))

    def summary(split: str) -> dict[str, Any]:
        row, counted = scores[split], confusions[split]
        found: dict[str, Any] = {"scores": row, "average": mean_of_all(row)}
        if len(counted) == len(tasks):
            found["last_accuracy"] = seen_accuracies([row] * len(row), [own.rows for own in counted])[-1]
            found["macro_f1"] = macro_f1(counted)
        return found

    metrics = [task.kind.metric for task in tasks]
    return {
        "tasks": [task.name for task in tasks],
        "metric": metric_name(metrics),
        "task_metrics": metrics,
        "higher_is_better": result["higher_is_better"],
        **summary("test"),
        "validation": summary("validation"),
    } | _probes(model, config, list(data.values()), result.get("probes", {}).get("fingerprints"))


def _probes(
    model: TrainedModel, config: RunConfig, tasks: list[TaskData], fingerprints: list[str] | None
) -> dict[str, Any]:
    """Score the probes with the weights that serve the last task. `fingerprints` are those that the run recorded."""
    if not config.probes.wanted:
        return {}
    config.probes.check(model.network)
    suite = ProbeSuite(config.probes, read_probes(config.probes, tasks, config.benchmark.rules_version), model.network)
    if fingerprints not in (None, suite.description()["fingerprints"]):
        raise InputError("The probes have changed since the run, so scores would not compare. Put them back.")
    model.serve(model.tasks[-1])
    return {"probes": suite.description() | {"scores": suite.scores(model.scorer, lambda name: None, None)}}


def _view(model: TrainedModel, task: Task) -> Any:
    known = model.saved.sequence
    if model.network.generative:
        return replace(known, tasks=[task]).scoring_view(0, 1)
    if known.scenario == "task":
        labels = known.head_labels.get(task.name, [])
    else:
        labels = [label for head in known.head_labels.values() for label in head]
    if not set(task.labels) <= set(labels):
        return None
    return known.view_through(task, [task.name] if known.scenario == "task" else list(known.head_labels))
