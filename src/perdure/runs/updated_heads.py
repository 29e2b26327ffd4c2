"""What an update does for its heads beyond what a run does, as its rows will never be seen again."""

import copy
from dataclasses import replace

from perdure.heads import alignment
from perdure.state.run_state import RunState
from perdure.tasks.kinds.base import Classification
from perdure.tasks.sequence import Task
from perdure.trials.training_trials import TrainingTrials


def realign_heads(run: RunState) -> None:
    """Train a trained head once more, on all classes together, once the calibrator has the task's rows.

    The update's rows show only some of the classes, so its new outputs have never been compared with the absent ones,
    and with a single label they have not trained at all. Samples of each class's stored Gaussian stand in for the rows
    that are gone, as with `head.align=true`. A head that rehearses, or that a router chooses, does not need it.
    """
    config, heads, view = run.config, run.network.heads, run.context.stage.seen[-1]
    is_trained = config.head.has_class_vectors and not heads.are_fitted and isinstance(view.task.kind, Classification)
    if not (config.update and is_trained and heads.sizes) or run.context.buffer.size or config.method.adapter_per_task:
        return
    if (gaussians := run.calibrator.class_gaussians(view)) is None:  # of a run from an earlier release
        return
    aligned = [copy.deepcopy(heads.named(name)).requires_grad_() for name in view.heads]
    alignment.align(aligned, *gaussians)
    for name, layer in zip(view.heads, aligned, strict=True):
        heads.named(name).load_state_dict(layer.state_dict())


def learn_held_out_rows(run: RunState, trials: TrainingTrials) -> None:
    """After an update's last scores, the rows that perdure has set aside join the sums of a fitted head too.

    Not if each task has its own adapter, whose head the method has already put away.
    """
    config, stage, record = run.config, run.context.stage, run.recorder.record
    tasks, is_last = [task for task in run.sequence.tasks if task.carved], stage.tasks.stop == len(run.sequence.tasks)
    if not (config.update and is_last and tasks and run.network.heads.are_fitted) or config.method.adapter_per_task:
        return
    with config.method.serving(run.module, stage.name):
        for task in tasks:
            with trials.features.standing_in([task], *task.carved):
                run.head_fitter.add_tasks(_held_out_to_train_on(task))
            trials.add_to_untrained_sums(_held_out_to_train_on(task))
            record.held_out_learned[task.name] = sum(len(task.splits[split]) for split in task.carved)
    if chosen := run.head_fitter.solve():
        record.head_settings[stage.name] = chosen
    run.calibrator.follow_heads(stage)


def _held_out_to_train_on(task: Task) -> list[Task]:
    return [replace(task, splits={"train": task.splits[split]}) for split in task.carved]
