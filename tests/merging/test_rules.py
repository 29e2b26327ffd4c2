"""Each rule against its formula on whole matrices."""

import math

import pytest
import torch

from perdure.lora.peft_format import Update
from perdure.merging import low_rank, rules
from perdure.merging.low_rank import cut_dense, cut_factors, relative_error
from perdure.merging.rules import MergeRule
from support import assert_close

OUT, IN = 23, 17


@pytest.fixture(autouse=True, params=[2**18, 5 * IN], ids=["whole", "in blocks"])
def block_size(request, monkeypatch):
    monkeypatch.setattr(rules, "_BLOCK_ENTRIES", request.param)


def drawn(seed, count=3, shape=(OUT, IN)):
    torch.manual_seed(seed)
    ranks = torch.randint(1, 5, (count,)).tolist()
    return [Update(torch.randn(r, shape[1]), torch.randn(shape[0], r), float(torch.rand(())) + 0.2) for r in ranks]


def dense(update):
    return torch.zeros(OUT, IN).double() if update is None else update.scale * update.b.double() @ update.a.double()


def merged(name, updates, importances=(), rank=IN, **options):
    return dense(MergeRule(name, rank=rank, **options).merge("layer", updates, importances).update)


def naive_ties(deltas, weights, density):
    trimmed = torch.zeros_like(deltas).flatten(1)
    for row, delta in zip(trimmed, deltas.flatten(1), strict=True):
        top = delta.abs().argsort(descending=True)[: int(density * len(delta))]
        row[top] = delta[top]
    result = []
    for entry in trimmed.T.tolist():
        sign = sum(w * value for w, value in zip(weights, entry, strict=True))
        agree = [(w, value) for w, value in zip(weights, entry, strict=True) if value * sign > 0]
        result.append(sum(w * value for w, value in agree) / sum(w for w, _ in agree) if agree else 0.0)
    return torch.tensor(result).double().view(OUT, IN)


@pytest.mark.parametrize("seed", range(4))
def test_each_rule_equals_its_formula_with_a_missing_module_as_zero(seed):
    updates = drawn(seed)
    updates.insert(seed, None)
    deltas, weights = torch.stack([dense(update) for update in updates]), (torch.rand(4) + 0.1).tolist()
    w = torch.tensor(weights).double()[:, None, None]
    signed = w * torch.tensor([1, -1, -1, 1])[:, None, None]
    fishers = torch.rand(4, OUT, IN).double() * torch.tensor([u is not None for u in updates])[:, None, None]
    importances = [None if u is None else f.__getitem__ for u, f in zip(updates, fishers, strict=True)]
    for found, expected in (
        (merged("average", updates), deltas.mean(0)),
        (merged("weighted", updates, weights=weights), (w * deltas).sum(0) / w.sum()),
        (merged("task_arithmetic", updates, weights=signed.flatten().tolist()), (signed * deltas).sum(0)),
        (merged("ties", updates, weights=weights, density=0.3), naive_ties(deltas, weights, 0.3)),
        (merged("dare", updates, weights=signed.flatten().tolist(), density=1.0), (signed * deltas).sum(0)),
        (merged("magmax", updates), deltas.gather(0, deltas.abs().argmax(0, keepdim=True))[0]),
        (merged("fisher", updates, importances, weights=weights), (w * fishers * deltas).sum(0) / (w * fishers).sum(0)),
    ):
        assert_close(found, expected, 1e-4)


def test_dare_drops_entries_independently_rescales_the_rest_and_repeats_with_its_seed():
    ones = Update(torch.ones(1, 200), torch.ones(200, 1), 1.0)

    def dare(seed=42, path="layer"):
        a, b, _ = MergeRule("dare", [1, -3], 0.25, rank=200, seed=seed).merge(path, [ones, ones]).update
        return (b @ a).round()

    values, counts = dare().unique(return_counts=True)
    assert values.tolist() == [-12, -8, 0, 4]
    assert_close(counts / 200**2, torch.tensor([3, 1, 9, 3]) / 16, 0.01)
    assert torch.equal(dare(), dare())
    assert not torch.equal(dare(), dare(seed=1)) and not torch.equal(dare(), dare(path="other"))


def test_the_identities():
    first, second = drawn(0, 2)
    flat = [torch.ones(OUT, IN).__getitem__] * 2
    for name in ("weighted", "task_arithmetic", "magmax", "fisher"):
        assert_close(merged(name, [first, second], flat, None, weights=[1, 0]), dense(first), 1e-4)
    assert_close(merged("task_arithmetic", [first, first], rank=None, weights=[1, -1]), dense(None), 1e-12)
    assert relative_error([MergeRule("task_arithmetic", [1, -1], rank=1).merge("", [first, first])]) == 0
    for name, options in (("average", {}), ("ties", {"density": 1.0}), ("magmax", {}), ("slerp", {"t": 0.3})):
        assert_close(merged(name, [first, first], rank=None, **options), dense(first), 1e-4)
    nothing = [torch.zeros(OUT, IN).__getitem__] * 2
    assert_close(merged("fisher", [first, second], nothing), (dense(first) + dense(second)) / 2, 1e-4)
    assert MergeRule("weighted", [0, 1]).merge("", [first, None]) is None


@pytest.mark.parametrize("seed", range(3))
def test_slerp_ends_on_its_inputs_and_moves_along_the_arc(seed):
    first, second = (update._replace(scale=update.scale / float(dense(update).norm())) for update in drawn(seed, 2))

    def angle(x, y):
        return math.acos(float(torch.cosine_similarity(x.flatten(), y.flatten(), 0)))

    for t, end in ((0, first), (1, second)):
        assert_close(merged("slerp", [first, second], t=t), dense(end), 1e-6)
    between, whole = merged("slerp", [first, second], t=0.3), angle(dense(first), dense(second))
    found = float(between.norm()), angle(between, dense(first)), angle(between, dense(second))
    assert found == pytest.approx((1, 0.3 * whole, 0.7 * whole), abs=1e-5)
    assert_close(merged("slerp", [first, first._replace(scale=-first.scale)], t=0.25), dense(first) / 2, 1e-6)
    assert_close(merged("slerp", [first, None], t=0.25), 0.75 * dense(first), 1e-6)


@pytest.mark.parametrize("name", ["average", "magmax"])
def test_a_truncation_is_the_best_there_is_and_reports_what_it_lost(name):
    updates = drawn(5, 4)
    whole, cut = merged(name, updates), MergeRule(name, rank=3).merge("", updates)
    values = torch.linalg.svdvals(whole)
    assert len(cut.update.a) == 3
    assert relative_error([cut]) == pytest.approx(float(values[3:].norm() / values.norm()), rel=1e-4)
    assert relative_error([cut]) == pytest.approx(float((dense(cut.update) - whole).norm() / whole.norm()), rel=1e-4)
    default = MergeRule(name).merge("", updates)
    assert len(default.update.a) == sum(len(update.a) for update in updates)
    assert (relative_error([default]) is None) == (name == "average")


def test_the_randomised_svd_of_a_large_module_is_next_to_the_exact_one(monkeypatch):
    delta = rules._ties([(update, 1.0) for update in drawn(0, 4, (300, 200))], 0.3)
    exact = relative_error([cut_dense(delta, 8)])
    monkeypatch.setattr(low_rank, "_EXACT_SIDE", 0)
    state = torch.get_rng_state()
    assert exact - 1e-6 < relative_error([cut_dense(delta, 8)]) < 1.001 * exact
    assert torch.equal(state, torch.get_rng_state())


def test_the_error_is_relative_to_all_modules_cut_or_not():
    first, second = drawn(1, 2)
    wide = Update(torch.cat([first.a, second.a]), torch.cat([first.b, second.b], 1), 1.0)
    cut = cut_factors(wide, 1)
    expected = (dense(cut.update) - dense(wide)).norm() / torch.stack([dense(wide), dense(first)]).norm()
    assert relative_error([cut, cut_factors(first, None)]) == pytest.approx(float(expected), rel=1e-5)
