"""The closed-form heads against scikit-learn, and their sums against the rows themselves."""

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity

from perdure.heads import alignment, fitted
from perdure.heads.base import CosineHead, LinearHead
from perdure.heads.closed_form import (
    RIDGES,
    SHARPNESS,
    SHRINKAGES,
    KernelDiscriminant,
    LinearDiscriminant,
    NearestMean,
    RanPAC,
    best_ridge,
)
from perdure.heads.named import NamedHeads
from perdure.heads.sums import DRIFT_RIDGE, ClassSums, estimate_drift, with_ones

LABELS = list("abcde")
CPU = torch.device("cpu")


def rows(seed, count=300):
    """Uneven classes, far from the origin, with correlated features."""
    draw = np.random.default_rng(seed)
    classes = np.concatenate([np.arange(5), draw.choice(5, count - 5, p=[0.4, 0.3, 0.1, 0.1, 0.1])])
    return 3 + draw.normal(size=(5, 7))[classes] + draw.normal(size=(count, 7)) @ draw.normal(size=(7, 7)) / 2, classes


def sums_of(x, classes, parts=None, weights=None):
    sums = ClassSums.empty(x.shape[1], 1 if parts is None else 2, True, CPU)
    parts = torch.zeros(len(x)) if parts is None else torch.tensor(parts)
    sums.add(torch.as_tensor(x), sums.rows_of([LABELS[c] for c in classes]), parts, weights)
    return sums


def scores(kind, sums, x):
    heads = NamedHeads()
    heads.kind = kind
    heads.add("old", x.shape[1], 3, CPU)
    heads.add("new", x.shape[1], 2, CPU)
    fitted.fit(kind, heads.fitted_layers(["old", "new"]), LABELS, sums)
    return heads.scores(torch.as_tensor(x).float(), ["old", "new"]).numpy()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shrinkage", [0.01, 0.5, 1.0])
def test_lda_is_scikit_learns(seed, shrinkage):
    x, classes = rows(seed)
    theirs = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage).fit(x, classes).decision_function(x)
    np.testing.assert_allclose(
        scores(LinearDiscriminant(shrinkage=shrinkage), sums_of(x, classes), x), theirs, atol=1e-3
    )


def log_polar(x):
    length = np.linalg.norm(x, axis=1, keepdims=True)
    return np.hstack([x / length, np.log(length / np.sqrt(x.shape[1]))])


def ridge_of(shrinkage, x, classes):
    within = x - np.array([x[classes == c].mean(0) for c in range(5)])[classes]
    return len(x) * (within**2).mean() * shrinkage / (1 - shrinkage)


@pytest.mark.parametrize(("seed", "noise"), [(0, 0), (1, 20), (2, 80)])
def test_the_shrinkage_is_the_largest_that_the_labels_do_not_speak_against(seed, noise):
    """By the density of a Gaussian process over the rows, in the directions that centring leaves."""
    x, classes = rows(seed, 60)
    x = np.hstack([x, np.random.default_rng(seed).normal(size=(60, noise))])
    basis = np.linalg.svd(np.ones((1, 60)))[2][1:]
    h, y = basis @ x, basis @ np.eye(5)[classes]

    def likelihood(shrinkage):
        kernel = np.eye(59) + h @ h.T / ridge_of(shrinkage, x, classes)
        return multivariate_normal(cov=kernel * (y * np.linalg.solve(kernel, y)).mean()).logpdf(y.T).sum()

    best = max(map(likelihood, SHRINKAGES))
    plausible = [shrinkage for shrinkage in SHRINKAGES if 2 * (best - likelihood(shrinkage)) / 5 < 6]
    assert LinearDiscriminant().choose_settings(sums_of(x, classes)) == {"shrinkage": max(plausible)}


@pytest.mark.parametrize("seed", range(3))
def test_kda_is_the_mean_of_an_lda_and_a_ridge_regression_on_linear_and_random_features(seed):
    (x, classes), head = rows(seed), KernelDiscriminant(shrinkage=0.2, width=40, nonlinear=True)
    unit = x / np.linalg.norm(x, axis=1, keepdims=True)
    h = np.hstack([log_polar(x), np.abs(unit @ head.projection(7).double().numpy())])
    lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.2).fit(h, classes).decision_function(h)
    ridge = Ridge(ridge_of(0.2, h, classes)).fit(h, np.eye(5)[classes]).predict(h)
    expected = (lda + ridge * np.sqrt(lda.var(1).sum() / ridge.var(1).sum())) / 2
    np.testing.assert_allclose(scores(head, sums_of(h, classes), x), expected, atol=1e-2)


@pytest.mark.parametrize("width", [None, 60])
def test_kda_is_linear_unless_the_labels_call_for_more(width):
    head, draw = KernelDiscriminant(width=width), np.random.default_rng(0)
    classes = np.arange(100) % 5
    x = 3 * np.eye(30)[classes] + draw.normal(size=(100, 30))
    mirrored = (x + 20 * np.eye(30)[classes]) * draw.choice([-1, 1], size=(100, 1))

    def sums(rows):
        return sums_of(head.expand(torch.tensor(rows), head.projection(30).double()), classes)

    chosen = head.choose_settings(sums(x))
    assert not chosen["nonlinear"] and head.choose_settings(sums(mirrored))["nonlinear"]
    lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=chosen["shrinkage"]).fit(log_polar(x), classes)
    np.testing.assert_allclose(scores(head, sums(x), x), lda.decision_function(log_polar(x)), atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_ncm_takes_the_mean_of_highest_cosine(seed):
    x, classes = rows(seed)
    cosines = cosine_similarity(x, [x[classes == c].mean(0) for c in range(5)])
    assert (scores(NearestMean(), sums_of(x, classes), x).argsort(1) == cosines.argsort(1)).all()


@pytest.mark.parametrize("seed", range(3))
def test_ranpac_is_ridge_regression_at_the_strength_that_is_best_on_held_out_rows(seed):
    (x, classes), head = rows(seed), RanPAC(width=120)
    h, y, held = np.maximum(x @ head.projection(7).double().numpy(), 0), np.eye(5)[classes], np.arange(300) % 5 == 0

    def error(ridge):
        return ((Ridge(ridge, fit_intercept=False).fit(h[~held], y[~held]).predict(h[held]) - y[held]) ** 2).sum()

    candidates = [ridge * (h**2).sum(0).mean() for ridge in RIDGES]
    best = min(candidates, key=error)
    assert best not in (candidates[0], candidates[-1])
    for kind, ridge in ((head, best), (RanPAC(width=120, ridge=7.0), 7.0)):
        theirs = Ridge(ridge, fit_intercept=False).fit(h, y).predict(h)
        np.testing.assert_allclose(scores(kind, sums_of(h, classes, held), x) / SHARPNESS, theirs, atol=1e-4)


@pytest.mark.parametrize("best", RIDGES)
def test_the_search_reaches_every_ridge(best):
    """With one feature the weight is 1 / (1 + λ), and the held-out rows want it to be 1 / (1 + `best`)."""
    grams, targets = torch.ones(2, 1, 1).double(), torch.tensor([1, 1 / (1 + best)], dtype=torch.float64)
    assert best_ridge(grams, targets.view(2, 1, 1), 1.0) == best


def test_ranpac_solves_a_matrix_that_rounding_left_indefinite():
    sums = sums_of(np.eye(2), [0, 1])
    sums.outer[0, 1, 1] = -1e-9
    weight, _ = RanPAC(ridge=1e-12).solve(sums)
    torch.testing.assert_close(weight / SHARPNESS, torch.diag(1 / (torch.tensor([1, -1e-9]).double() + 1e-12)))


@pytest.mark.parametrize("seed", range(3))
def test_sums_are_the_same_in_any_order_and_a_weight_of_two_counts_a_row_twice(seed):
    (x, classes), order = rows(seed), np.random.default_rng(seed).permutation(300)
    whole = sums_of(np.concatenate([x, x[order[:9]]]), np.concatenate([classes, classes[order[:9]]]))
    pieces = sums_of(x[order[:9]], classes[order[:9]], weights=torch.full((9,), 2.0))
    for part in np.array_split(order[9:], 4):
        pieces = pieces.plus(sums_of(x[part], classes[part]))
    torch.testing.assert_close(pieces.by_class[:, pieces.rows_of(whole.labels)], whole.by_class)
    torch.testing.assert_close(pieces.outer, whole.outer)


def test_moved_sums_are_those_of_the_moved_rows_and_the_drift_is_a_ridge_regression():
    (old, classes), (new, _), draw = rows(0), rows(1, 50), np.random.default_rng(2)
    after = new + np.tanh(new @ draw.normal(size=(7, 7)) / 9)
    drift, z = estimate_drift(torch.tensor(new), torch.tensor(after)), with_ones(torch.tensor(new)).numpy()
    regression = Ridge(DRIFT_RIDGE * (z**2).sum(0).mean(), fit_intercept=False).fit(z, after - new)
    expected = sums_of(old + regression.predict(with_ones(torch.tensor(old)).numpy()), classes)
    moved = sums_of(old, classes).moved(drift)
    torch.testing.assert_close((moved.by_class, moved.outer), (expected.by_class, expected.outer))
    assert estimate_drift(torch.tensor(new), torch.tensor(new)).equal(torch.eye(8).double())


@pytest.mark.parametrize(
    "kind", [NearestMean(), LinearDiscriminant(), KernelDiscriminant(), RanPAC(width=40), LinearHead(align=True)]
)
def test_one_row_a_class_is_enough_and_a_class_without_rows_is_never_chosen(kind):
    x = np.eye(7)[:4] * 5
    h = kind.expand(torch.tensor(x).float(), kind.projection(7)) if hasattr(kind, "width") else x
    found = scores(kind, sums_of(h, range(4), [0] * 4 if isinstance(kind, RanPAC) else None), np.vstack([x, -x]))
    assert found.argmax(1)[:4].tolist() == [0, 1, 2, 3] and 4 not in found.argmax(1)


@pytest.mark.parametrize("kind", [LinearHead(align=True), CosineHead(align=True)])
def test_alignment_teaches_random_heads_to_tell_all_their_classes_apart(kind):
    torch.manual_seed(0)
    x, classes = rows(0, 2000)
    x -= x.mean(0)
    assert (scores(kind, sums_of(x, classes), x).argmax(1) == classes).mean() > 0.8


def test_alignment_converges_to_lda_which_is_the_best_classifier_of_its_gaussians(monkeypatch):
    monkeypatch.setattr(alignment, "STEPS", 1000)
    monkeypatch.setattr(alignment, "_RATE", 0.3)
    torch.manual_seed(0)
    x, classes = rows(0, 2000)
    best = LinearDiscriminantAnalysis("lsqr", alignment.SHRINKAGE, priors=[0.2] * 5).fit(x, classes).predict(x)
    assert (scores(LinearHead(align=True), sums_of(x, classes), x).argmax(1) == best).mean() > 0.97


def test_the_cosine_head_gives_scaled_cosines():
    layer, x = CosineHead(scale=9).build(7, 3, True), torch.randn(4, 7)
    np.testing.assert_allclose(layer(x).detach(), 9 * cosine_similarity(x, layer.weight.detach()), atol=1e-5)
