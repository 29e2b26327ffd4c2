"""`method.curvature=features`."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import perdure
from perdure.fisher import statistics
from perdure.fisher.signals import Likelihoods, along_random_direction
from perdure.lora import inject
from support import QUICK, checkpoint


def test_it_is_the_gauss_newton_matrix_of_the_normalised_features():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 5)), torch.randn(1, 3)
    inject(model, "0")
    draws = x.expand(40_000, -1)
    sums = statistics.measure(model, lambda: Likelihoods(along_random_direction(model(draws))), "kronecker")
    jacobian = torch.func.jacrev(lambda y: F.normalize(model[1:](y), dim=0) * 5**0.5)(model[0](x)[0].detach())
    expected = jacobian.T @ jacobian
    assert (sums["0/g_sketch"] / len(draws) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("method", ["ewc_pp", "online_ewc"])
def test_it_holds_the_features_of_the_first_task_and_leaves_the_heads_alone(method, no_report):
    from sklearn.datasets import load_digits

    def drift(strength):
        settings = [f"method={method}", "method.curvature=features", f"method.strength={strength}", "growth=none"]
        run = perdure.run([*QUICK, "benchmark.scenario=task", "benchmark.max_train_rows=200", *settings])["folder"]
        before, after = (perdure.load(run, after=task) for task in ("perm1", "perm2"))
        x = torch.tensor(load_digits().data[:100, before.view("perm1").task.transform.order] / 16).float()
        fisher = checkpoint(run)["method"]["terms"][0]["fisher"]
        assert not fisher["heads.0.weight/diagonal"].any()
        return (F.normalize(before.network.features({"x": x})) - F.normalize(after.network.features({"x": x}))).norm()

    assert drift(10) < drift(0) / 3


def test_a_model_that_writes_is_refused(on_text, tiny):
    with pytest.raises(perdure.InputError, match="answers in words"):
        perdure.run([*on_text, f"model.name={tiny('llama')}", "method.curvature=features"])
