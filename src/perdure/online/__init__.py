"""Learning from a stream of scored examples, while serving predictions."""

from perdure.online.learner import OnlineLearner

__all__ = ["OnlineLearner"]
