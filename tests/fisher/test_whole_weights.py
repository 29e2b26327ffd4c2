"""Kronecker factors on weights that train whole, against one example at a time, in float64."""

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import perdure
from perdure.extending import QuadraticPenalty
from perdure.fisher import statistics
from perdure.fisher.conversion import as_factors
from perdure.fisher.elastic import ElasticWeights
from perdure.fisher.fused import FusedPenalty
from perdure.fisher.layers import kronecker_layers
from perdure.fisher.signals import Likelihoods
from perdure.fisher.step_limit import StepLimit
from perdure.lora import inject
from support import QUICK, assert_close, assert_same_run, checkpoint, consolidate, interrupt

EXAMPLES = 9
LAYERS = {
    "linear": (lambda: nn.Linear(4, 3), (4,)),
    "Conv1D over tokens": (lambda: Conv1D(3, 4), (5, 4)),
    "convolution": (lambda: nn.Conv2d(2, 3, (3, 2), stride=(2, 1), padding=1, dilation=(1, 2)), (2, 5, 4)),
    "reflecting convolution": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), (2, 4, 4)),
}


def problem(kind):
    torch.manual_seed(0)
    make, shape = LAYERS[kind]
    network = nn.Sequential(make(), nn.Tanh()).double()
    return network, network[0], torch.randn(EXAMPLES, *shape).double() + 1


def likelihoods(network, x):
    return network(x).flatten(1).log_softmax(-1)[:, 0]


def measured(network, x, directions=64):
    term = ElasticWeights()
    sums = statistics.measure(network, lambda: Likelihoods(likelihoods(network, x)), "kronecker")
    consolidate(term, network, sums, 1.0, directions)
    return term


def naive_curvature(network, layer, x):
    """G ⊗ X over the weight's entries in their stored order. Autograd says which inputs each output position reads."""
    transposed, inputs, gradients = isinstance(layer, Conv1D), [], []
    for example in x:
        y = layer(example[None])
        (g,) = torch.autograd.grad(likelihoods(network[1:], y), y)
        y, g = (t.movedim(1 if isinstance(layer, nn.Conv2d) else -1, -1).reshape(-1, 3) for t in (y, g))
        for position in range(len(y)):
            (read,) = torch.autograd.grad(y[position, 0], layer.weight, retain_graph=True)
            inputs.append(read[:, 0] if transposed else read[0].flatten())
            gradients.append(g[position])
    of_x = sum(row.outer(row) for row in inputs) / len(inputs)
    of_g = sum(row.outer(row) for row in gradients) / len(x)
    return torch.kron(of_x, of_g) if transposed else torch.kron(of_g, of_x)


@pytest.mark.parametrize("kind", LAYERS)
def test_the_penalty_its_gradient_and_its_diagonal_equal_the_loop(kind):
    network, layer, x = problem(kind)
    term, curvature = measured(network, x), naive_curvature(network, layer, x)
    biases = sum(torch.autograd.grad(likelihoods(network, one[None]), layer.bias)[0].square() for one in x) / EXAMPLES
    move, bias_move = torch.randn_like(layer.weight), torch.randn_like(layer.bias)
    layer.weight.data += move
    layer.bias.data += bias_move
    expected = (move.flatten() @ curvature @ move.flatten() + biases @ bias_move.square()) / 2
    assert expected > 0.01
    for penalty in (term.penalty(network), FusedPenalty()([term], network)):
        assert_close(penalty, expected, 1e-5)
        assert_close(torch.autograd.grad(penalty, layer.weight)[0].flatten(), curvature @ move.flatten(), 1e-5)
    diagonal = as_factors(term.fisher, network, term.anchor)["0.weight/diagonal"]
    assert_close(diagonal, curvature.diag().view_as(layer.weight), 1e-9)


def test_for_one_example_the_factors_are_its_exact_fisher():
    network, layer, x = problem("linear")
    term, move = measured(network, x[:1]), torch.randn_like(layer.weight)
    (gradient,) = torch.autograd.grad(likelihoods(network, x[:1]), layer.weight)
    layer.weight.data += move
    assert_close(term.penalty(network), (gradient * move).sum().square() / 2, 1e-9)


def test_what_is_no_plain_matrix_keeps_its_diagonal_and_so_does_all_beside_lora():
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 2, groups=2), nn.utils.spectral_norm(nn.Conv2d(2, 2, 1))]
    network = nn.Sequential(*convolutions, nn.Flatten(), nn.LayerNorm(8), *(nn.Linear(8, 8) for _ in range(4)))
    network[6].weight = network[5].weight
    network[7].weight.requires_grad_(False)
    assert kronecker_layers(network) == {"0": (2, 2), "8": (8, 8)}
    term = measured(network, torch.randn(4, 2, 3, 3))
    assert term.anchor.keys() == {name for name, p in network.named_parameters() if p.requires_grad}
    inject(network, "7", rank=2)
    network[8].requires_grad_()
    assert kronecker_layers(network) == {"7": (8, 8)}


def test_outputs_that_a_user_adds_to_a_layer_are_free_until_the_next_task_ends():
    network, layer, x = problem("linear")
    term = measured(network, x)
    before = term.covariance("0", "g").quadratic(torch.eye(3).double())
    network[0] = nn.Linear(4, 5).double()
    network[0].weight.data[:3], network[0].bias.data[:3] = layer.weight, layer.bias
    assert term.penalty(network) == 0
    sums = statistics.measure(network, lambda: Likelihoods(likelihoods(network, x)), "kronecker")
    consolidate(term, network, sums, 1.0, 64)
    expected = statistics.pad_to(before, (5, 5)) + sums["0/g_sketch"] / EXAMPLES
    assert_close(term.covariance("0", "g").quadratic(torch.eye(5).double()), expected, 1e-6)


@pytest.mark.parametrize("kind", list(LAYERS)[:3])
@pytest.mark.parametrize("directions", [1, 64])
def test_sgd_never_passes_the_minimum_of_a_steep_penalty_and_is_left_alone_under_a_flat_one(kind, directions):
    network, layer, x = problem(kind)
    terms = [measured(network, part, directions) for part in x.split(5)]
    optimizer, limit, sizes = torch.optim.SGD(network.parameters(), lr=0.1), StepLimit(), []
    for parameter in layer.parameters():
        parameter.data += torch.randn_like(parameter)
    for _ in range(10):
        optimizer.zero_grad()
        penalty = 1e4 * sum(term.penalty(network) for term in terms)
        penalty.backward()
        plain = layer.weight.grad.clone()
        limit(terms, network, optimizer, 1e-3)
        limit(terms, network, torch.optim.Adam(network.parameters()), 1e4)
        assert_close(layer.weight.grad, plain)
        limit(terms, network, optimizer, 1e4)
        optimizer.step()
        sizes.append(penalty.item())
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[-1] < sizes[0] / 10


def test_a_plan_counts_the_factors_and_the_diagonals_of_all_else():
    settings = [*QUICK, "adapter=none", "growth=none", "method=online_ewc", "method.directions=16", "out=run"]
    kept = perdure.run(settings)["cost"]["state_bytes"]
    planned = QuadraticPenalty("kronecker").planned_bytes(perdure.load("run").network.requires_grad_(), tasks=2)
    assert kept <= planned < 4 * kept  # a plan also counts the sums that are being measured


def test_a_run_under_plain_sgd_learns_and_resumes_at_a_strength_that_would_make_it_diverge(monkeypatch):
    settings = [*QUICK, "adapter=none", "growth=none", "guard=none", "schedule=constant", "method.strength=300"]
    settings += ["optimizer=sgd", "optimizer.momentum=0", "optimizer.lr=0.2", "train.steps_per_task=80"]
    run = perdure.run(settings)
    assert "backbone.layers.0/g_root" in checkpoint(run["folder"])["method"]["terms"][0]["fisher"]
    assert run["metrics"]["forgetting"] < 0.05
    assert run["matrix"][1][1] > run["matrix"][0][1] + 0.1
    interrupt([*settings, "out=run"], step=120)
    perdure.resume("run")
    assert_same_run("run", run["folder"])
    monkeypatch.setattr(StepLimit, "__call__", lambda *_: None)
    with pytest.raises(perdure.RunError, match="finite"):
        perdure.run(settings)


@pytest.mark.parametrize("space", ["kronecker", "factors"])
def test_a_linear_layer_with_its_own_forward_gets_its_exact_diagonal(space):
    class Tripled(nn.Linear):
        def forward(self, x):
            return super().forward(3 * x)

    torch.manual_seed(0)
    network, x = nn.Sequential(Tripled(4, 3)).double(), torch.randn(EXAMPLES, 4).double()
    sums = statistics.measure(network, lambda: Likelihoods(likelihoods(network, x)), space)
    gradients = [torch.autograd.grad(likelihoods(network, row[None]), network[0].weight)[0] for row in x]
    torch.testing.assert_close(sums["0.weight/diagonal"], torch.stack(gradients).square().sum(0))
