"""The public names for writing a method, and for using perdure's callbacks in your own Lightning module."""

from perdure.experiment.own_trainer import fit_task
from perdure.fisher.signals import Likelihoods
from perdure.growth.rank import RankGrowth
from perdure.methods.base import Method
from perdure.methods.ewc_pp import EWCPlusPlus
from perdure.training.guard_callback import Guard
from perdure.training.protocol import Learner

__all__ = ["EWCPlusPlus", "Guard", "Learner", "Likelihoods", "Method", "RankGrowth", "fit_task"]
