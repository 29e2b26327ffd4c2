import math

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from perdure import InputError
from perdure.lora import LoRALayer, count_parameters, inject


def trained(kind="linear", seed=0, **settings):
    torch.manual_seed(seed)
    layer = LoRALayer(nn.Linear(5, 7) if kind == "linear" else Conv1D(7, 5), **({"rank": 3, "alpha": 6} | settings))
    layer.set_B(torch.randn(7, layer.rank))
    return layer


def test_a_new_layer_equals_its_base_and_only_the_factors_train():
    base, x = nn.Linear(4, 8), torch.randn(3, 4)
    layer = LoRALayer(base, rank=4, alpha=8)
    assert torch.equal(layer(x), base(x))
    assert [name for name, p in layer.named_parameters() if p.requires_grad] == ["lora_A", "lora_B"]
    counts = count_parameters(layer)
    assert (counts.trainable, counts.total, counts.ratio) == (48, 88, 48 / 88)


@pytest.mark.parametrize("kind", ["linear", "conv1d"])
@pytest.mark.parametrize(("rslora", "scale"), [(False, 2), (True, 6 / math.sqrt(3))])
def test_output_and_effective_weight_follow_the_formula(kind, rslora, scale):
    layer, x = trained(kind, rslora=rslora), torch.randn(2, 6, 5)
    weight = (layer.base.weight.T if kind == "conv1d" else layer.base.weight) + scale * layer.lora_B @ layer.lora_A
    torch.testing.assert_close(layer(x), x @ weight.T + layer.base.bias)
    torch.testing.assert_close(layer.effective_weight(), weight.T if kind == "conv1d" else weight)


@pytest.mark.parametrize("kind", ["linear", "conv1d"])
@pytest.mark.parametrize("seed", range(3))
def test_merged_equals_unmerged(kind, seed):
    layer, x = trained(kind, seed), torch.randn(4, 5)
    expected, base = layer(x), layer.base.weight.clone()
    layer.merge()
    layer.merge()
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(layer.base(x), expected)
    layer.unmerge()
    assert torch.equal(layer.base.weight, base)
    assert torch.equal(layer(x), expected)


def test_a_bf16_base_gets_float32_factors_and_does_not_drift():
    layer = LoRALayer(nn.Linear(5, 7).bfloat16(), rank=3)
    layer.set_B(torch.randn(7, 3))
    base = layer.base.weight.clone()
    for _ in range(200):
        layer.merge()
        layer.unmerge()
    assert torch.equal(layer.base.weight, base)
    assert layer.lora_A.dtype == layer.lora_B.dtype == torch.float32
    assert layer(torch.randn(2, 5).bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_merging_keeps_an_update_that_the_bases_precision_would_round_away(dtype):
    layer, x = LoRALayer(nn.Linear(5, 7).to(dtype), rank=3), torch.randn(2, 5).to(dtype)
    layer.set_B(1e-4 * torch.randn(7, 3))
    base, expected = layer.base.weight.float(), layer(x)
    layer.merge()
    torch.testing.assert_close(layer.base.weight - base, layer.delta_weight(), atol=1e-7, rtol=0)
    torch.testing.assert_close(layer(x), expected, atol=0.02, rtol=0)
    layer.unmerge()
    assert layer.base.weight.dtype == layer.base.bias.dtype == dtype


def test_setters_check_shapes_and_reach_a_merged_layer():
    layer, x = trained(), torch.randn(4, 5)
    with pytest.raises(InputError, match=r"A has shape \[3, 5\], not \[1, 5\]"):
        layer.set_A(torch.ones(1, 5))  # copy_ would broadcast this
    layer.merge()
    layer.set_B(torch.zeros(7, 3))
    assert layer.merged
    merged = layer(x)
    layer.unmerge()
    torch.testing.assert_close(merged, layer.base(x))


def test_dropout_acts_on_the_update_alone_and_only_in_training():
    layer, x = trained(dropout=0.5), torch.randn(64, 5)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))
    layer.set_B(torch.zeros(7, 3))
    assert torch.equal(layer.train()(x), layer.base(x))


@pytest.mark.parametrize("rslora", [False, True])
def test_growth_keeps_the_output_and_the_new_ranks_learn(rslora):
    layer, x = trained(rslora=rslora), torch.randn(4, 5)
    before, scale = layer(x), layer.scale
    layer.grow(2)
    assert (layer.rank, layer.scale) == (5, scale)
    torch.testing.assert_close(layer(x), before)
    layer(x).square().sum().backward()
    assert layer.lora_B.grad[:, 3:].abs().min() > 0


def blocks():
    layer = nn.ModuleList(nn.ModuleDict({"query": nn.Linear(2, 2), "subquery": nn.Linear(2, 2)}) for _ in range(11))
    return nn.ModuleDict({"layer": layer, "norm": nn.LayerNorm(2)})


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("query", [f"layer.{i}.query" for i in range(11)]),
        (["layer.1.*"], ["layer.1.query", "layer.1.subquery"]),
        (["[23].query", "layer.2.query"], ["layer.2.query", "layer.3.query"]),
        (r".*\.(0|10)\.subquery", ["layer.0.subquery", "layer.10.subquery"]),
    ],
)
def test_targets_by_name_glob_or_regular_expression(targets, expected):
    model = blocks()
    assert list(inject(model, targets)) == expected
    assert {name.rpartition(".")[0] for name, p in model.named_parameters() if p.requires_grad} == set(expected)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (["query", "qeury"], "'qeury' matches no linear layer. Did you mean 'query'"),
        ("norm", "no linear"),
        ([], "empty"),
    ],
)
def test_a_target_that_matches_nothing_is_refused_and_changes_nothing(targets, message):
    model = blocks()
    with pytest.raises(InputError, match=message):
        inject(model, targets)
    assert all(p.requires_grad for p in model.parameters())
