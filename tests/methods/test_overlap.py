"""The overlap of a new task's inputs with the earlier ones', and the share of the penalty that follows from it."""

from functools import partial

import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from perdure.callbacks import EWCPlusPlus, Learner, Likelihoods, fit_task
from perdure.fisher.covariance import Covariance, overlap
from perdure.lightning.trainer import quiet_lightning


def dense(covariance):
    matrix = covariance.root @ covariance.root.T + covariance.rest.diag()
    return matrix / matrix.trace()


@pytest.mark.parametrize("seed", range(5))
def test_it_is_twice_the_error_of_the_best_map_that_blocks_one_task_and_passes_the_other(seed):
    torch.manual_seed(seed)
    first, second = (Covariance(torch.randn(9, k).double(), torch.rand(9).double() ** 4) for k in (2, 5))
    a, b = dense(first), dense(second)
    best = b @ torch.linalg.inv(a + b)
    missed = best - torch.eye(9)
    error = (best @ a @ best.T + missed @ b @ missed.T).trace()
    assert overlap(first, second) == pytest.approx(2 * error.item(), abs=1e-5)
    assert overlap(first, first.scaled(7)) == pytest.approx(1, abs=1e-5)


def test_directions_that_differ_have_none_even_at_a_small_angle_and_beside_dead_units():
    first, second = (Covariance(torch.tensor([[1.0], [slope], [0.0]]), torch.zeros(3)) for slope in (0.0, 0.3))
    assert overlap(first, second) == pytest.approx(0, abs=1e-4)


class Logistic(Learner):
    def __init__(self):
        super().__init__()
        self.network = nn.Linear(4, 2, bias=False)

    def log_likelihoods(self, batch, sampled):
        return Likelihoods(-nn.functional.cross_entropy(self.network(batch[0]), batch[1], reduction="none"))

    def training_step(self, batch, index):
        return self.total_loss(self.mean_loss_of(batch), len(batch[0]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


class Watched(EWCPlusPlus):
    def loss_terms(self, context, batch):
        terms = super().loss_terms(context, batch)
        self.last = terms["penalty"].item(), self.elastic.value(context.network, self.strength).item()
        return terms


def learn(module, method, columns, once=False):
    """On eight rows whose second moment is the identity on these columns."""
    x = torch.eye(4)[columns].repeat(8 // len(columns), 1)
    loader = DataLoader(TensorDataset(x, x.argmax(1) % 2), 4)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = partial(Trainer, accelerator="cpu", enable_model_summary=False, **quiet)
    with quiet_lightning():
        fit_task(module, iter(loader) if once else loader, steps=2, trainer=trainer, method=method)


@pytest.mark.parametrize(
    ("columns", "expected", "share"), [([0, 1], 1, 1), ([0, 2], 1 / 2, 1), ([0, 2, 3, 3], 1 / 3, 4 / 9)]
)
def test_a_task_gets_less_of_the_penalty_the_less_its_inputs_overlap(columns, expected, share):
    torch.manual_seed(0)
    module, method = Logistic(), Watched(shrinkage=0.0)
    learn(module, method, [0, 1])
    learn(module, method, columns)
    applied, whole = method.last
    assert method.input_overlaps == pytest.approx([expected], abs=1e-4)
    assert whole > 0 and applied == pytest.approx(share * whole, rel=1e-3)


@pytest.mark.parametrize(("gamma", "share"), [(1.0, 4 / 5), (0.5, 1)])
def test_the_penalty_of_many_tasks_is_that_of_four(gamma, share):
    torch.manual_seed(0)
    module, method = Logistic(), Watched(gamma=gamma)
    for _ in range(6):
        learn(module, method, [0, 1])
    applied, whole = method.last
    assert whole > 0 and applied == pytest.approx(share * whole, rel=1e-3)


def test_rows_that_can_be_read_only_once_are_left_for_training():
    module, method = Logistic(), Watched()
    learn(module, method, [0, 1])
    learn(module, method, [2, 3], once=True)
    assert (method.input_overlaps, module.global_step) == ([], 2)
