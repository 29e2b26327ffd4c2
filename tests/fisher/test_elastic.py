"""Each penalty and its gradient against the dense formula."""

import pytest
import torch
from torch import nn

from perdure.fisher import covariance, statistics
from perdure.fisher.covariance import Directions
from perdure.fisher.elastic import ElasticWeights
from perdure.fisher.signals import Likelihoods
from perdure.lora import LoRALayer
from support import consolidate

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
    consolidate(elastic, layer, sums, GAMMA, directions)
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
    stored, (values, vectors) = (
        covariance.from_sketch(*covariance.sketch(rows), Directions(3)),
        torch.linalg.eigh(rows.T @ rows),
    )
    torch.testing.assert_close(stored.root @ stored.root.T, vectors[:, -3:] * values[-3:] @ vectors[:, -3:].T)
    torch.testing.assert_close(stored.diagonal(), rows.square().sum(0))


@pytest.mark.parametrize("seed", range(3))
def test_a_wide_matrix_is_recovered_from_its_sketch(seed):
    torch.manual_seed(seed)
    rows = torch.randn(500, 10) @ torch.randn(10, 400) + 0.1 * torch.randn(500, 400)
    sketched, diagonal = covariance.sketch(rows)
    assert sketched.shape == (400, covariance.SKETCH_COLUMNS)
    exact, stored = rows.T @ rows, covariance.from_sketch(sketched, diagonal, Directions(16))
    assert (dense(stored) - exact).norm() / exact.norm() < 0.005
    torch.testing.assert_close(stored.diagonal(), exact.diagonal())


@pytest.mark.parametrize(("total_width", "kept"), [(400, 55), (300_000, 49)])
def test_the_directions_follow_the_spectrum_within_a_budget(total_width, kept):
    torch.manual_seed(0)
    basis, values = torch.linalg.qr(torch.randn(400, 400)).Q, torch.cat([torch.linspace(9, 1, 55), torch.zeros(345)])
    directions = Directions.chosen(None, total_width)
    stored = covariance.from_sketch(*covariance.sketch((basis * values.sqrt()).T, directions.columns), directions)
    assert stored.root.shape == (400, kept) and 4 * total_width * (kept + 1) <= covariance.BUDGET_BYTES
    torch.testing.assert_close(stored.diagonal(), basis.square() @ values)
    if kept == 55:
        torch.testing.assert_close(stored.root.square().sum(0), values[:55], atol=1e-3, rtol=0)


def test_shrinkage_spreads_a_share_of_the_trace_over_all_directions():
    torch.manual_seed(0)
    stored = covariance.Covariance(torch.randn(6, 2), torch.rand(6))
    expected = 0.6 * dense(stored) + 0.4 * dense(stored).trace() / 6 * torch.eye(6)
    torch.testing.assert_close(dense(stored.shrunk(0.4)), expected)


@pytest.mark.parametrize("directions", [16, None])
@pytest.mark.parametrize("rows", [torch.zeros(3, 300), torch.ones(1, 300), torch.zeros(3, 5)])
def test_a_degenerate_matrix_stays_finite(rows, directions):
    stored = covariance.from_sketch(*covariance.sketch(rows), Directions.chosen(directions, 300))
    torch.testing.assert_close(dense(stored), rows.T @ rows, atol=1e-4 if directions else 1e-3, rtol=0)


def test_the_probe_that_checkpoints_depend_on_has_not_changed():
    sketched, _ = covariance.sketch(torch.eye(300)[:1])
    assert sketched[0, :12].tolist() == [1, 1, 1, -1, -1, 1, 1, 1, 1, -1, 1, 1]
