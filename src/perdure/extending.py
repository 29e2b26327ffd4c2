"""The public names for writing a method, an adapter or a head. The shipped methods import only these, and LoRA."""

from perdure.adapters.base import Adapter
from perdure.errors import InputError, RunError, check_choice, check_range
from perdure.fisher.signals import evaluation_mode
from perdure.fisher.statistics import add_statistics, pad_to
from perdure.growth.change import Change
from perdure.heads.base import Head
from perdure.lora.layer import is_adaptable, is_transposed
from perdure.merging.rules import MergeRule
from perdure.merging.weights import merge_weights
from perdure.models.network import head_parameters
from perdure.plugins.inputs import measure_inputs
from perdure.plugins.method import Method, Need
from perdure.plugins.penalty import QuadraticPenalty, measure_fisher
from perdure.training.context import Context, TaskInfo
from perdure.training.replay import Rehearsal, ReplayBuffer
from perdure.training.settings import ReplaySettings
from perdure.training.step import Term
from perdure.training.tensor_tree import Settled
from perdure.training.unlabelled import UnlabelledText
from perdure.warning_log import warn

__all__ = [
    "Adapter",
    "Change",
    "Context",
    "Head",
    "InputError",
    "MergeRule",
    "Method",
    "Need",
    "QuadraticPenalty",
    "Rehearsal",
    "ReplayBuffer",
    "ReplaySettings",
    "RunError",
    "Settled",
    "TaskInfo",
    "Term",
    "UnlabelledText",
    "add_statistics",
    "check_choice",
    "check_range",
    "evaluation_mode",
    "head_parameters",
    "is_adaptable",
    "is_transposed",
    "measure_fisher",
    "measure_inputs",
    "merge_weights",
    "pad_to",
    "warn",
]
