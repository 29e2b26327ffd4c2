"""The batched statistics against a loop over single, unpadded examples, in float64."""

import copy

import pytest
import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, BertConfig, GPT2Config

from perdure.fisher import statistics
from perdure.fisher.signals import Likelihoods
from perdure.lora import inject, lora_layers
from perdure.lora.layer import is_linear
from perdure.models.hf.pooled import PooledNetwork, final_layer
from support import assert_close

LENGTHS = [7, 2, 5, 3, 7, 1, 4]
CONFIGS = {
    "bert": BertConfig(vocab_size=20, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=12),
    "gpt2": GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, pad_token_id=0),
}


class Problem:
    def __init__(self, architecture, lora=True):
        torch.manual_seed(0)
        backbone = AutoModelForSequenceClassification.from_config(copy.deepcopy(CONFIGS[architecture]))
        self.network = PooledNetwork(backbone, "test", "native", final_layer(backbone))
        if lora:
            # BERT's pooler comes after pooling, so it sees no tokens.
            inject(backbone, [*self.network.default_targets(), *(["pooler.dense"] * (architecture == "bert"))], rank=2)
        self.network.add_head("task", 3)
        self.network.double().train()  # dropout is on, and measuring must turn it off
        for parameter in self.network.parameters():
            parameter.data.normal_(0, 0.4)
        self.tokens = torch.randint(1, 20, (len(LENGTHS), max(LENGTHS)))
        self.labels = torch.randint(3, (len(LENGTHS),))

    def likelihoods(self, rows, network=None):
        lengths = torch.tensor([LENGTHS[row] for row in rows])
        mask = (torch.arange(lengths.max()) < lengths[:, None]).long()
        inputs = {"input_ids": self.tokens[rows, : lengths.max()] * mask, "attention_mask": mask}
        logits = (network or self.network)(inputs, ["task"])
        return Likelihoods(logits.log_softmax(-1)[range(len(rows)), self.labels[rows]], mask)

    def batched(self, space, size):
        total = {}
        for rows in torch.arange(len(LENGTHS)).split(size):
            measured = statistics.measure(self.network, lambda rows=rows: self.likelihoods(rows.tolist()), space)
            total = statistics.add_statistics(total, measured)
        return total

    def squared_gradients(self, network):
        """Σ over examples, by plain backward passes."""
        trainable = {name: p for name, p in network.eval().named_parameters() if p.requires_grad}
        sums = {name: torch.zeros_like(p) for name, p in trainable.items()}
        for row in range(len(LENGTHS)):
            network.zero_grad()
            self.likelihoods([row], network).values.sum().backward()
            for name, parameter in trainable.items():
                sums[name] += 0 if parameter.grad is None else parameter.grad.square()
        return sums


every_size = pytest.mark.parametrize("size", [1, 2, 3, 7])
every_architecture = pytest.mark.parametrize("architecture", CONFIGS)


@every_size
@every_architecture
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all weights"])
def test_factors_equal_the_loop(architecture, size, lora):
    problem = Problem(architecture, lora)
    measured = problem.batched("factors", size)
    assert measured.pop("examples") == len(LENGTHS)
    expected = {f"{name}/diagonal": value for name, value in problem.squared_gradients(problem.network).items()}
    assert max(value.max() for value in expected.values()) > 0.1
    assert_close(measured, expected, 1e-9)


@every_size
@every_architecture
def test_product_equals_the_loop_over_the_whole_weight(architecture, size):
    problem = Problem(architecture)
    twin = copy.deepcopy(problem.network)
    for layer in lora_layers(twin).values():
        layer.base.weight.requires_grad_()  # its gradient is that of the effective weight
    expected, measured = problem.squared_gradients(twin), problem.batched("product", size)
    for name, layer in lora_layers(twin).items():
        whole = expected[f"{name}.base.weight"]
        assert_close(measured[f"{name}/product"], whole.T if layer.transposed else whole, 1e-9)
    assert_close(measured["heads.0.weight/diagonal"], expected["heads.0.weight"], 1e-9)


@every_size
@every_architecture
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all weights"])
def test_kronecker_factors_equal_the_loop(architecture, size, lora):
    problem = Problem(architecture, lora)
    measured = problem.batched("kronecker", size)
    problem.network.eval()
    modules = problem.network.backbone.named_modules(prefix="backbone")
    layers = lora_layers(problem.network) or {name: layer for name, layer in modules if is_linear(layer)}
    assert {key.removesuffix("/tokens") for key in measured if key.endswith("/tokens")} == layers.keys()
    for name, layer in layers.items():
        calls = []
        with layer.register_forward_hook(lambda _, x, y, calls=calls: calls.append((x[0], y))):
            values = [problem.likelihoods([row]).values for row in range(len(LENGTHS))]
        x = torch.cat([x.detach().flatten(0, -2) for x, _ in calls])
        gradients = [torch.autograd.grad(value, y)[0] for value, (_, y) in zip(values, calls, strict=True)]
        g = torch.cat([g.flatten(0, -2) for g in gradients])
        assert measured[f"{name}/tokens"] == len(x) == (len(LENGTHS) if "pooler" in name else sum(LENGTHS))
        assert_close(measured[f"{name}/x_sketch"], x.T @ x, 1e-9)
        assert_close(measured[f"{name}/g_sketch"], g.T @ g, 1e-9)
        assert_close(measured[f"{name}/g_diagonal"], g.square().sum(0), 1e-9)


def test_measuring_leaves_gradients_modes_and_hooks_alone():
    problem = Problem("bert")
    problem.network.heads.eval()
    modes = [module.training for module in problem.network.modules()]
    problem.batched("kronecker", 3)
    assert [module.training for module in problem.network.modules()] == modes
    assert all(p.grad is None for p in problem.network.parameters())
    assert not any(layer._forward_hooks for layer in lora_layers(problem.network).values())


def test_a_layer_used_twice_tied_weights_and_in_place_activations():
    torch.manual_seed(0)
    twice, first, second = (nn.Linear(3, 3) for _ in range(3))
    second.weight = first.weight
    network = nn.Sequential(twice, nn.LeakyReLU(inplace=True), twice, first, nn.Tanh(), second).double()
    x = torch.randn(5, 3).double()
    measured = statistics.measure(network, lambda: Likelihoods(network(x).sum(1)), "factors")
    for name, parameter in network.named_parameters():
        expected = sum(torch.autograd.grad(network(row).sum(), parameter)[0].square() for row in x)
        assert_close(measured[f"{name}/diagonal"], expected, 1e-12)


def test_the_average_discounts_old_sums_and_follows_growth():
    total = statistics.add_statistics({"a": torch.ones(1, 2), "gone": torch.ones(1)}, {"a": torch.ones(2, 2)}, 0.5)
    assert_close(total, {"a": torch.tensor([[1.5, 1.5], [1, 1]]), "gone": torch.tensor([0.5])})
