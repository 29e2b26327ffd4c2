"""After an update, training a trained head once more, on all classes together.

The update's rows show only some of the classes, so its new outputs have never been compared with the absent ones, and
with a single label they have not trained at all. Samples of each class's stored Gaussian stand in for the rows that are
gone, as with `head.align=true`.
"""

import copy

from perdure.heads import alignment
from perdure.state.run_state import RunState
from perdure.tasks.kinds.base import Classification


def realign_heads(run: RunState) -> None:
    """Once the calibrator has the task's rows. A fitted head, and one that rehearses or is routed to, need nothing."""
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
