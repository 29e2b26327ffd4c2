"""LoRA on Conv2d against PEFT, and its Fisher against autograd."""

import copy

import pytest
import torch
from torch import nn

from perdure.fisher import statistics
from perdure.fisher.signals import Likelihoods
from perdure.lora import Adapters, LoRALayer, inject
from perdure.system.errors import InputError
from support import assert_close

SHAPES = [
    {"kernel_size": 1},
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": (2, 3), "dilation": 2, "padding": "same", "padding_mode": "reflect"},
]


@pytest.mark.parametrize("shape", SHAPES)
def test_an_adapter_from_peft_computes_the_same_merged_or_not(shape):
    import peft

    torch.manual_seed(0)
    base, x = nn.Sequential(nn.Conv2d(3, 4, **shape)), torch.randn(2, 3, 7, 6)
    theirs = peft.get_peft_model(
        copy.deepcopy(base), peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    )
    theirs.save_pretrained("adapter")
    adapters = Adapters(base)
    adapters.add("theirs", "adapter")
    adapters.activate("theirs")
    assert_close(base(x), theirs(x), 1e-5)
    adapters.merge()
    assert_close(base(x), theirs(x), 1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_fisher_of_a_convolution(shape):
    torch.manual_seed(0)
    plain, x = nn.Conv2d(3, 4, **shape), torch.randn(5, 3, 7, 6)
    model = nn.Sequential(copy.deepcopy(plain))
    inject(model, "0", rank=2)

    def measured(space):
        return statistics.measure(model, lambda: Likelihoods(model(x).sin().sum((1, 2, 3))), space)

    gradients = [torch.autograd.grad(plain(row[None]).sin().sum(), plain.weight)[0].flatten(1) for row in x]
    assert_close(measured("product")["0/product"], sum(gradient**2 for gradient in gradients), 1e-2)
    # A change of the weight moves the outputs by tr(ΔW·X·ΔWᵀ), summed over all positions.
    sums, change, g = (
        measured("kronecker"),
        torch.randn_like(plain.weight),
        plain(x).cos().detach().movedim(1, 0).flatten(1),
    )
    moved = plain._conv_forward(x, change, None).square().sum()
    torch.testing.assert_close((change.flatten(1) @ sums["0/x_sketch"] @ change.flatten(1).T).trace(), moved)
    assert_close(sums["0/g_sketch"], g @ g.T, 1e-3)
    assert sums["0/tokens"] == g.shape[1]


def test_a_target_that_matches_linear_layers_selects_only_those():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Linear(4, 4))
    assert list(inject(copy.deepcopy(model), "*")) == ["1"] and list(inject(model, ["*", "0"])) == ["0", "1"]


def test_a_convolution_with_groups_is_refused():
    with pytest.raises(InputError, match="without groups"):
        LoRALayer(nn.Conv2d(4, 4, 3, groups=2))
