"""The maths of surveys, new directions and trials, against closed forms."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from perdure.fisher.elastic import ElasticWeights
from perdure.growth import structure
from perdure.growth.additions import Addition, added_since, shapes_of
from perdure.growth.directions import shorten_new_ranks, start_along_gradient
from perdure.growth.inheritance import inherited
from perdure.growth.survey import Finding, Survey, best_places
from perdure.growth.trial import TrialOutcome, verdict
from perdure.lora import LoRALayer
from perdure.models.mlp import MLP
from perdure.models.network import DataShape


def surveyed(network, additions, objective, steps=40, lr=0.02):
    """In a plain loop. Returns the findings, and the weights that the first fit ended on."""
    survey = Survey(network, additions)
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], lr, weight_decay=0.0)

    def fit(callbacks, length):
        for _ in range(length):
            optimizer.zero_grad()
            objective().backward()
            for callback in callbacks:
                callback.transform_gradients(None)
            optimizer.step()
            for callback in callbacks:
                callback.after_step(None)

    fit(survey.learning(), steps)
    learned = {name: value.clone() for name, value in network.state_dict().items()}
    fit(survey.measuring(), 3)
    return survey.findings(), learned


@pytest.mark.parametrize("seed", range(5))
def test_on_a_quadratic_each_place_is_credited_with_exactly_its_own_fall(seed):
    torch.manual_seed(seed)
    network, target, fisher = nn.ParameterDict({"w": torch.randn(6, 3)}), torch.randn(6, 3), torch.rand(6, 3) * 5
    first = network["w"].detach().clone()

    def entries(w):  # a task's loss, and a penalty for leaving the start
        return (w - target).square() + fisher * (w - first).square()

    additions = {"rows": [Addition("w", [2, 2], [6, 2])], "column": [Addition("w", [6, 2], [6, 3])]}
    findings, learned = surveyed(network, additions, lambda: entries(network["w"]).sum())
    fall = entries(first) - entries(learned["w"])
    assert torch.equal(learned["w"][:2, :2], first[:2, :2]), "old entries are held"
    assert findings["rows"].gain == pytest.approx(float(fall[2:, :2].sum()), rel=1e-4)
    assert findings["column"].gain == pytest.approx(float(fall[:, 2].sum()), rel=1e-4)
    assert [finding.parameters for finding in findings.values()] == [8, 6]


@pytest.mark.parametrize("stiff", ["a", "b"])
def test_of_two_places_with_one_gradient_the_one_with_less_stored_curvature_wins(stiff):
    network = nn.ParameterDict({name: torch.zeros(4) for name in "ab"})

    def objective():
        return (network["a"] + network["b"] - 1).square().sum() + 30 * network[stiff].square().sum()

    findings, _ = surveyed(network, {name: [Addition(name, [0], [4])] for name in "ab"}, objective)
    assert best_places(findings, only_one=True) == best_places(findings, only_one=False) == list({"a", "b"} - {stiff})


@pytest.mark.parametrize(
    ("gains", "sizes", "several", "one"),
    [
        ([1, 8, 1], [10, 10, 10], "b", "b"),
        ([3, 4, 2], [10, 10, 10], "ab", "b"),
        ([1, 5, 2], [1, 1000, 10], "abc", "b"),
        ([3, 6, 5], [1, 1000, 10], "ac", "b"),
        ([-3, -1, -2], [10, 10, 10], "b", "b"),
    ],
)
def test_places_are_taken_by_their_gain_for_each_parameter(gains, sizes, several, one):
    findings = {name: Finding(gain, size, []) for name, gain, size in zip("abc", gains, sizes, strict=True)}
    assert ["".join(best_places(findings, only_one)) for only_one in (False, True)] == [several, one]


@pytest.mark.parametrize("seed", range(5))
def test_a_new_rank_starts_along_the_gradient_that_the_old_ones_cannot_follow(seed):
    def grown():
        torch.manual_seed(seed)
        network = nn.Sequential(LoRALayer(nn.Linear(24, 12), rank=2, alpha=2))
        nn.init.normal_(network[0].lora_B)
        shapes = shapes_of(network)
        network[0].grow(1)
        return network, added_since(shapes, network)

    (network, additions), x = grown(), torch.eye(24)
    before, old = network(x).detach(), network[0].lora_A[:2].detach().clone()
    wanted = before + torch.randn(24, 1) @ torch.randn(1, 12)
    gradient = (before - wanted).T  # ∂L/∂W, as the inputs are the unit vectors
    missing = torch.linalg.svd(gradient - gradient @ torch.linalg.pinv(old) @ old)[2][0]
    findings, _ = surveyed(network, {"0": additions}, lambda: (network(x) - wanted).square().sum(), 100)

    network, additions = grown()
    start_along_gradient(network, additions, findings["0"].moves)
    row = network[0].lora_A[2].detach()
    assert torch.cosine_similarity(row, missing, dim=0).abs() > 0.9  # a random row has about 0.2
    assert (old @ row).abs().max() < 1e-6 and float(row.norm()) == pytest.approx(3**-0.5)
    torch.testing.assert_close(network(x), before)


@pytest.mark.parametrize("convolution", [False, True])
def test_a_new_rank_responds_no_more_than_a_random_one(convolution):
    torch.manual_seed(0)
    network = nn.Sequential(LoRALayer(nn.Conv2d(16, 4, 1) if convolution else nn.Linear(16, 4), rank=1, alpha=1))
    layer, shapes = network[0], shapes_of(network)
    layer.grow(2)
    layer.lora_A.data[1:] = torch.eye(16)[:2] / 3**0.5
    x = torch.randn(500, 16) * torch.tensor([30] + [1] * 15)  # the first new row reads an input that dwarfs the others
    before = layer.lora_A.detach().clone()
    shorten_new_ranks(network, added_since(shapes, network), lambda: network(x[..., None, None] if convolution else x))
    usual = (x @ nn.Linear(16, 4000).weight.T).square().mean().sqrt()
    assert (x @ layer.lora_A[1]).square().mean().sqrt().item() == pytest.approx(usual.item(), rel=0.03)
    assert layer.lora_A[[0, 2]].equal(before[[0, 2]])


def widened(seed, heads=False):
    torch.manual_seed(seed)
    network = MLP([3]).build(DataShape("numbers", 6, shared_outputs=None if heads else 8))
    network.add_head("old", 8)
    first = {name: parameter.detach().clone() for name, parameter in network.named_parameters()}
    network.heads.requires_grad_(False)
    shapes = shapes_of(network)
    change = structure.apply(network, {"kind": "width", "units": 2, "fresh": True})
    return network, added_since(shapes, network), change, first


@pytest.mark.parametrize("seed", range(5))
def test_a_new_pair_of_units_points_at_the_outputs_that_are_wrong(seed):
    network, additions, *_ = widened(seed)
    x, wrong = torch.randn(200, 6), torch.randn(8).sign()
    before = network({"x": x}).detach()
    wanted = before + x[:, :1] * wrong
    findings, _ = surveyed(network, {"": additions}, lambda: (network({"x": x}) - wanted).square().mean(), 100)

    network, additions, *_ = widened(seed)
    start_along_gradient(network, additions, findings[""].moves)
    assert (network.backbone.layers[1].weight[:, 3].sign() @ wrong).abs() == 8
    torch.testing.assert_close(network({"x": x}), before)


@pytest.mark.parametrize("heads", [False, True])
def test_fresh_units_are_anchored_where_they_are_silent_with_an_average_units_fisher(heads):
    network, _, change, first = widened(0, heads)
    fisher = {f"{name}/diagonal": torch.rand_like(value) for name, value in first.items()}
    heir = inherited(ElasticWeights(fisher, first), network, change, "factors")
    key = "backbone.layers.0.weight"
    assert torch.equal(heir.anchor[key], torch.cat([first[key], torch.zeros(2, 6)]))
    usual = 0 if heads else fisher[f"{key}/diagonal"].sum(0) / 3  # a frozen head never hears them
    torch.testing.assert_close(heir.fisher[f"{key}/diagonal"][3:], usual + torch.zeros(2, 6))
    assert torch.equal(heir.fisher[f"{key}/diagonal"][:3], fisher[f"{key}/diagonal"])


@pytest.mark.parametrize("seed", range(20))
def test_a_trial_pays_when_a_paired_t_statistic_is_over_two(seed):
    random = np.random.default_rng(seed)
    without = random.exponential(size=50)
    grown = without + random.normal(-0.08, 0.3, size=50)
    found = verdict(TrialOutcome(without / 50, 0), TrialOutcome(grown / 50, 0), min_gain=0)
    assert 2 * found.gain / found.needed == pytest.approx(stats.ttest_rel(without, grown).statistic)
    assert found.pays == (stats.ttest_rel(without, grown).statistic > 2)


def test_a_trial_counts_the_penalty_and_needs_its_least_gain_and_two_finite_fits():
    high, low = np.full(4, 0.25), np.full(4, 0.2)
    assert verdict(TrialOutcome(high, 0), TrialOutcome(low, 0.1), 0.01).pays
    assert not verdict(TrialOutcome(high, 0), TrialOutcome(low, 0.3), 0.01).pays
    assert not verdict(TrialOutcome(high, 0), TrialOutcome(low, 0), 0.21).pays
    assert verdict(TrialOutcome(high, 0.5), TrialOutcome(high, 0.1), 0.01).pays
    for broken in (None, TrialOutcome(high * np.nan, 0), TrialOutcome(high, np.inf)):
        for pair in ((broken, TrialOutcome(low, 0)), (TrialOutcome(high, 0), broken)):
            assert not verdict(*pair, 0).pays and verdict(*pair, 0).record()["gain"] is None
