"""The methods that give each task a new adapter, and GPM, against naive versions with dense matrices."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import perdure
from naive import LR, ROWS, STEPS, Naive
from perdure.callbacks import Likelihoods
from perdure.extending import measure_inputs
from perdure.lora import LoRALayer
from perdure.methods.ewc_lora import EWCLoRA
from perdure.methods.n_lora import NonCollidingLoRA
from perdure.methods.stacked import penalty_on_update
from perdure.system.seeding import reseed
from support import GROWING, QUICK, checkpoint, events

# Loops call their closures at once.
# ruff: noqa: B023


class Stacked(Naive):
    """Earlier updates are folded into the base."""

    def __init__(self, *overrides):
        super().__init__(*overrides)
        self.base = {layer: self.w[f"{layer}.base.weight"] for layer in self.layers}

    def tasks(self):
        for task, name in enumerate(self.run["tasks"]):
            reseed(0, "task start", name)
            for layer in self.layers if task else ():
                a, b = self.w[f"{layer}.lora_A"], self.w[f"{layer}.lora_B"]
                self.w[f"{layer}.base.weight"] = self.w[f"{layer}.base.weight"] + self.update(self.w, layer)
                self.w[f"{layer}.lora_A"] = torch.empty(a.shape).uniform_(*(s * a.shape[1] ** -0.5 for s in (-1, 1)))
                self.w[f"{layer}.lora_A"] = self.w[f"{layer}.lora_A"].double()
                self.w[f"{layer}.lora_B"] = torch.zeros_like(b)
            yield task

    def earlier(self, layer):
        return self.w[f"{layer}.base.weight"] - self.base[layer]

    def check(self):
        saved = load_file(f"{self.run['folder']}/adapters/03-perm3/adapter_model.safetensors")
        for layer in self.layers:
            a, b = (saved[f"base_model.model.{layer.removeprefix('backbone.')}.lora_{f}.weight"].double() for f in "AB")
            assert len(a) == 12
            torch.testing.assert_close(2 * b @ a, self.earlier(layer) + self.update(self.w, layer), rtol=0, atol=1e-5)

    def check_that_the_penalty_counts(self):
        assert events(self.run["folder"], "step")[-1]["penalty"] > 5e-4


def inputs_of(naive, task):
    """For each layer, [in, rows]."""
    naive.logits(naive.w, naive.data[task][0], task, signals=(signals := {}))
    return {layer: x.T for layer, (x, _) in signals.items()}


def grown_basis(basis, inputs, threshold):
    """One direction at a time, as Saha et al. state it."""
    directions = torch.linalg.svd(inputs - basis @ basis.T @ inputs).U
    for direction in directions.T:
        if (basis.T @ inputs).square().sum() >= threshold * inputs.square().sum():
            break
        basis = torch.cat([basis, direction[:, None]], dim=1)
    return basis


@pytest.mark.parametrize("power", [1, 2])
def test_olora(power):
    naive = Stacked("method=olora", "method.strength=0.05", f"method.power={power}")
    earlier = {layer: [] for layer in naive.layers}

    def overlap(w):
        pairs = ((old, new) for layer in earlier for a in earlier[layer] for old in a for new in w[f"{layer}.lora_A"])
        return sum(abs(old @ new) ** power for old, new in pairs)

    for task in naive.tasks():
        naive.fit(lambda w: naive.loss(w, task) + 0.05 * overlap(w))
        for layer in naive.layers:
            earlier[layer].append(naive.w[f"{layer}.lora_A"])
    naive.check()


def test_n_lora():
    naive = Stacked("method=n_lora", "method.strength=0.003")
    for task in naive.tasks():
        naive.fit(lambda w: naive.loss(w, task) + 0.003 * sum(naive.update(w, one).abs().sum() for one in naive.layers))
    naive.check()
    naive.check_that_the_penalty_counts()


def test_n_lora_as_its_authors_code_has_it():
    layer = LoRALayer(nn.Linear(5, 5), rank=2)
    layer.set_B(torch.randn(5, 2))
    context = type("Context", (), {"network": nn.Sequential(layer)})
    expected = sum(abs(row @ column) for row in layer.lora_A for column in layer.lora_B.T)
    found = NonCollidingLoRA(0.4, "reversed").loss_terms(context, None)["penalty"]
    torch.testing.assert_close(found, 0.4 * expected)


def test_ella():
    naive = Stacked("method=ella", "method.strength=3000")

    def alignment(w):
        return sum((naive.update(w, layer) * naive.earlier(layer)).square().sum() for layer in naive.layers)

    for task in naive.tasks():
        naive.fit(lambda w: naive.loss(w, task) + 3000 * alignment(w))
    naive.check()
    naive.check_that_the_penalty_counts()


@pytest.mark.parametrize("max_entries", [2**20, 128])
def test_ewc_lora(max_entries):
    naive = Stacked("method=ewc_lora", "method.strength=60", "method.gamma=0.5", f"method.max_entries={max_entries}")
    sums, fisher = dict.fromkeys(naive.layers, 0), {}
    for task in naive.tasks():
        naive.fit(
            lambda w: naive.loss(w, task) + 30 * sum((f * naive.update(w, n) ** 2).sum() for n, f in fisher.items())
        )
        for layer in naive.layers:
            sums[layer] = 0.5 * sums[layer]
            for row in range(ROWS):
                loss = naive.loss(w := naive.live(), task, rows=slice(row, row + 1))
                sums[layer] += torch.autograd.grad(loss, w[f"{layer}.base.weight"])[0] ** 2 / ROWS
        fisher = dict(sums)
        if max_entries == 128:  # the first layer has 6×64 weights, and so two groups of three rows
            groups = fisher[naive.layers[0]].split(3)
            fisher[naive.layers[0]] = torch.cat([g.sum(1).outer(g.sum(0)) / g.sum() for g in groups])
    naive.check()
    naive.check_that_the_penalty_counts()


def test_the_fisher_of_a_7b_models_layer_takes_a_sixteenth_of_its_weights():
    kept = EWCLoRA()._grouped(torch.empty(4096, 4096, device="meta"))
    assert sum(tensor.numel() for tensor in kept.values()) == 4096 * 4096 // 16 + 4096


def test_a_penalty_on_the_update_keeps_nothing_of_its_size_for_the_backward_pass():
    layer, sizes = LoRALayer(nn.Linear(30, 20), rank=2), []
    layer.set_B(torch.randn(20, 2))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        penalty = penalty_on_update(layer, lambda update: 2 * update, degree=2)
    torch.testing.assert_close(penalty, layer.delta_weight().square().sum())
    assert max(sizes) == 2 * 30


def test_sd_lora():
    naive, directions = Stacked("method=sd_lora"), {}

    def with_magnitudes(w):
        scaled = {
            layer: sum(w[name] * one for name, one in directions.items() if layer in name) for layer in naive.base
        }
        return w | {f"{layer}.base.weight": base + scaled[layer] for layer, base in naive.base.items()}

    for task in naive.tasks():
        naive.fit(lambda w: naive.loss(with_magnitudes(w), task))
        naive.w = with_magnitudes(naive.w)
        for layer in naive.layers:
            update, name = naive.update(naive.w, layer), f"{layer}.magnitude{task}"
            naive.w[name], directions[name] = update.norm(), update / update.norm()
            naive.trained.append(name)
    naive.check()


@pytest.mark.parametrize("power", [1, 2])
def test_inflora(power):
    naive = Stacked("method=inflora", "method.threshold=0.8", f"method.power={power}")
    naive.trained = [name for name in naive.trained if name.endswith("lora_B")]
    memory = {layer: base.new_zeros(base.shape[1], 0) for layer, base in naive.base.items()}

    def measured(task):
        """With power 2, the covariance stands in for the inputs, as in the authors' code."""
        return {layer: x if power == 1 else x @ x.T for layer, x in inputs_of(naive, task).items()}

    for task in naive.tasks():
        for layer, x in measured(task).items():
            free, lengths, _ = torch.linalg.svd(x - memory[layer] @ memory[layer].T @ x)
            naive.w[f"{layer}.lora_A"] = (free[:, :4] * (lengths[:4] > 1e-5 * x.norm())).T / 3**0.5
        naive.fit(lambda w: naive.loss(w, task))
        for layer, x in measured(task).items():
            memory[layer] = grown_basis(memory[layer], x, 0.8 + 0.2 * task / 3)
    naive.check()


@pytest.mark.parametrize("scenario", ["domain", "task"])
def test_gpm(scenario):
    thresholds = [0.95, 0.99][: 2 if scenario == "domain" else 1]
    naive = Naive("method=gpm", "adapter=none", f"method.threshold={thresholds}".replace(" ", ""), scenario=scenario)
    memory = {layer: naive.w[f"{layer}.weight"].T[:, :0] for layer in naive.layers}
    for task in range(3):
        for _ in range(STEPS):
            gradients = naive.gradient(lambda w: naive.loss(w, task))
            for layer, basis in memory.items() if task else ():
                gradients[f"{layer}.weight"] -= gradients[f"{layer}.weight"] @ basis @ basis.T
                gradients[f"{layer}.bias"] *= 0
            naive.w = naive.w | {name: naive.w[name] - LR * g for name, g in gradients.items()}
        for (layer, x), threshold in zip(inputs_of(naive, task).items(), thresholds, strict=True):
            memory[layer] = grown_basis(memory[layer], x, threshold)
    naive.check()


@pytest.mark.parametrize("settings", ["gpm adapter=none", "gpm", "inflora"])
def test_under_adam_and_through_growth_no_protected_direction_moves(settings):
    overrides = [*QUICK, *f"method={settings}".split(), "method.threshold=0.9", "optimizer.weight_decay=0.1"]
    overrides += ["growth=none"] if "adapter=none" in settings else GROWING
    first = perdure.run([*overrides, "benchmark.n_tasks=1"])["folder"]
    second = perdure.run([f"init_from={first}", "benchmark.n_tasks=2"])
    assert bool(second["growth"]) == ("adapter=none" not in settings)
    before, after = perdure.load(first), perdure.load(second["folder"])
    for path, basis in checkpoint(first)["method"]["memory"].items():
        change = after.network.get_submodule(path).weight - before.network.get_submodule(path).weight
        assert basis.shape[1] and (change @ basis).abs().max() < 1e-5 < 0.01 < change.abs().max()


@pytest.mark.parametrize("width", [12, 1100])
def test_inputs_are_measured_without_padding_and_when_wide_by_a_sketch(width):
    torch.manual_seed(0)
    layer, x = nn.Linear(width, 2), torch.randn(6, 5, 4) @ torch.randn(4, width)
    mask = torch.arange(5) < torch.tensor([5, 1, 2, 3, 4, 5])[:, None]

    class Context:
        network, device = layer, torch.device("cpu")
        counts, fisher_batches, all_reduce = (lambda batch: True), (lambda batch: [batch]), dict

        def log_likelihoods(rows):
            return Likelihoods(layer(x[rows]).sum((1, 2)), mask[rows])

    root = measure_inputs(Context, [slice(0, 4), slice(4, 6)], {"": layer})[""]
    assert root.shape == (width, min(width, 256))
    torch.testing.assert_close(root @ root.T, x[mask].T @ x[mask], rtol=1e-3, atol=1e-2)
