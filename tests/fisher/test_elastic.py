"""Each penalty and its gradient against the dense formula."""

import pytest
import torch
from torch import nn

from perdure.fisher import covariance, statistics
from perdure.fisher.elastic import ElasticWeights
from perdure.fisher.signals import Likelihoods
from perdure.lora import LoRALayer

GAMMA = 0.7


def dense(matrix):
    return matrix.root @ matrix.root.T + torch.diag(matrix.rest)


def shake(layer):
    for factor in (layer.lora_A, layer.lora_B):
        factor.data += torch.randn_like(factor)


def learn_task(layer, elastic, space, rows, directions=16):
    """Consolidate a task whose log-likelihood is linear in the output, so that g is known. Returns x and g."""
    x, g = torch.randn(rows, 3, 5).to(layer.lora_A), torch.randn(rows, 3, 4).to(layer.lora_A)
    sums = statistics.measure(layer, lambda: Likelihoods((layer(x) * g).sum((1, 2))), space)
    elastic.consolidate(layer, sums, GAMMA, directions)
    return x, g


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("grown", [False, True])
@pytest.mark.parametrize("space", statistics.SPACES)
def test_penalty_and_gradient_equal_the_dense_formula(space, grown, seed):
    torch.manual_seed(seed)
    layer, elastic, tasks = LoRALayer(nn.Linear(5, 4).double(), rank=2, alpha=3), ElasticWeights(), []
    for weight, rows in ((GAMMA, 6), (1, 9)):
        shake(layer)
        a_star, b_star = layer.lora_A.detach().clone(), layer.lora_B.detach().clone()
        tasks.append((weight, *learn_task(layer, elastic, space, rows), a_star, b_star))
    if grown:
        layer.grow(3)
    shake(layer)

    s, a, b = layer.scale, layer.lora_A, layer.lora_B
    change = s * b @ a - s * b_star @ a_star
    if space == "kronecker":
        big_g = sum(w * torch.einsum("nto,ntp->op", g, g) / len(g) for w, _, g, _, _ in tasks)
        big_x = sum(w * torch.einsum("nti,ntj->ij", x, x) / (3 * len(x)) for w, x, *_ in tasks) / (GAMMA + 1)
        expected = change.flatten() @ torch.kron(big_g, big_x) @ change.flatten() / 2
    else:
        expected = 0
        for weight, x, g, a_then, b_then in tasks:
            whole = torch.einsum("nto,nti->noi", g, x)
            if space == "product":
                expected += weight * (whole.square().mean(0) * change.square()).sum() / 2
            else:
                expected += weight * ((s * b_then.T @ whole).square().mean(0) * (a[:2] - a_star).square()).sum() / 2
                expected += weight * ((s * whole @ a_then.T).square().mean(0) * (b[:, :2] - b_star).square()).sum() / 2

    actual = elastic.penalty(layer)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=0)
    torch.testing.assert_close(torch.autograd.grad(actual, [a, b]), torch.autograd.grad(expected, [a, b]))


def test_a_truncated_kronecker_penalty_is_the_formula_on_what_is_stored():
    torch.manual_seed(0)
    layer, elastic = LoRALayer(nn.Linear(5, 4).double(), rank=2), ElasticWeights()
    for _ in range(3):
        learn_task(layer, elastic, "kronecker", 8, directions=2)
    anchor = layer.delta_weight().detach()
    shake(layer)
    g, x = (covariance.Covariance(elastic.fisher[f"/{s}_root"], elastic.fisher[f"/{s}_rest"]) for s in "gx")
    assert (g.root.shape, x.root.shape) == ((4, 2), (5, 2)), "the state does not grow with the tasks"
    change = layer.delta_weight() - anchor
    torch.testing.assert_close(elastic.penalty(layer), torch.trace(dense(g) @ change @ dense(x) @ change.T) / 2)


@pytest.mark.parametrize("space", statistics.SPACES)
def test_the_penalty_is_exactly_zero_at_the_anchor_even_after_growth(space):
    layer, elastic = LoRALayer(nn.Linear(5, 4), rank=2), ElasticWeights()
    assert elastic.penalty(layer) is None
    layer.set_B(100 * torch.randn(4, 2))
    learn_task(layer, elastic, space, 8)
    layer.grow(2)
    assert elastic.penalty(layer) == 0


def test_a_narrow_matrix_keeps_its_top_eigenvectors_and_its_diagonal():
    torch.manual_seed(0)
    rows = torch.randn(50, 12).double()
    stored, (values, vectors) = covariance.from_sketch(*covariance.sketch(rows), 3), torch.linalg.eigh(rows.T @ rows)
    torch.testing.assert_close(stored.root @ stored.root.T, vectors[:, -3:] * values[-3:] @ vectors[:, -3:].T)
    torch.testing.assert_close(stored.diagonal(), rows.square().sum(0))


@pytest.mark.parametrize("seed", range(3))
def test_a_wide_matrix_is_recovered_from_its_sketch(seed):
    torch.manual_seed(seed)
    rows = torch.randn(500, 10) @ torch.randn(10, 400) + 0.1 * torch.randn(500, 400)
    sketched, diagonal = covariance.sketch(rows)
    assert sketched.shape == (400, covariance.SKETCH_COLUMNS)
    exact, stored = rows.T @ rows, covariance.from_sketch(sketched, diagonal, 16)
    assert (dense(stored) - exact).norm() / exact.norm() < 0.005
    torch.testing.assert_close(stored.diagonal(), exact.diagonal())


@pytest.mark.parametrize("rows", [torch.zeros(3, 300), torch.ones(1, 300), torch.zeros(3, 5)])
def test_a_degenerate_matrix_stays_finite(rows):
    stored = covariance.from_sketch(*covariance.sketch(rows), 16)
    torch.testing.assert_close(dense(stored), rows.T @ rows, atol=1e-4, rtol=0)


def test_the_probe_that_checkpoints_depend_on_has_not_changed():
    sketched, _ = covariance.sketch(torch.eye(300)[:1])
    assert sketched[0, :12].tolist() == [1, 1, 1, -1, -1, 1, 1, 1, 1, -1, 1, 1]
