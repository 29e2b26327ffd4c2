"""What an update does for its heads beyond what a run does, as its rows will never be seen again."""

import copy
from dataclasses import replace

from perdure.features.feature_memo import FeatureMemo
from perdure.heads import alignment
from perdure.state.run_state import RunState
from perdure.tasks.kinds.base import Classification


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


def learn_held_out_rows(run: RunState, memo: FeatureMemo) -> None:
    """Once they have been scored, the rows that perdure has set aside join the sums of a fitted head too."""
    task = run.context.view.task
    if not (run.config.update and run.network.heads.are_fitted and task.carved):
        return
    with run.config.method.serving(run.module, task.name), memo.standing_in([task], *task.carved):
        run.head_fitter.add_tasks([replace(task, splits={"train": task.splits[split]}) for split in task.carved])
    if chosen := run.head_fitter.solve():
        run.recorder.record.head_settings[task.name] = chosen
    run.recorder.record.held_out_learned[task.name] = sum(len(task.splits[split]) for split in task.carved)
