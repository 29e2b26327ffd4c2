"""Growing between two fits, as a run and `fit_task` both do it."""

from perdure.growth.callback import Growth
from perdure.methods.base import Method
from perdure.training.protocol import Learner
from perdure.training.state import Moments


def grow(learner: Learner, growth: Growth, method: Method, moments: Moments) -> Moments:
    """Grow the learner's network and tell the method what changed. Returns `moments` under their new names."""
    change = growth.grow(learner.network)
    if change is None:
        return moments
    method.on_growth(learner, change)
    return change.follow(moments)
