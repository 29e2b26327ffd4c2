"""Each method's whole run against a naive version, weight for weight."""

import pytest
import torch
from torch.nn import functional as F

import perdure
from naive import LR, ROWS, SCENARIOS, STEPS, Naive
from support import checkpoint, events

# Loops call their closures at once.
# ruff: noqa: B023


def quadratic_form(naive, task, space):
    """A function of two sets of weights, from one backward pass for each example. And the Kronecker factors."""
    squares, x_rows, g_rows = [], {}, {}
    for row in range(ROWS):
        w, signals = naive.live(), {}
        loss = naive.loss(w, task, rows=slice(row, row + 1), signals=signals)
        for layer, (x, y) in signals.items():
            x_rows.setdefault(layer, []).append(x.detach()[0])
            g_rows.setdefault(layer, []).append(torch.autograd.grad(loss, y, retain_graph=True)[0][0])
        squares.append(torch.autograd.grad(loss, list(w.values())))
    mean_squares = {
        name: torch.stack(g).square().mean(0) for name, g in zip(w, zip(*squares, strict=True), strict=True)
    }
    if space == "factors":
        return {name: mean_squares[name] for name in naive.trained}
    if space == "product":
        return {layer: mean_squares[f"{layer}.base.weight"] for layer in naive.layers}
    second_moment = lambda rows: torch.stack(rows).T @ torch.stack(rows) / ROWS  # noqa: E731
    factors = {layer: (second_moment(g_rows[layer]), second_moment(x_rows[layer])) for layer in naive.layers}
    if "backbone.layers.0.weight" not in naive.w:
        return factors
    biases = {f"{layer}.bias": mean_squares[f"{layer}.bias"] for layer in naive.layers}
    return {f"{layer}.weight": pair for layer, pair in factors.items()} | biases


def distance(naive, fisher, w, anchor):
    total = 0
    for name, f in fisher.items():
        change = w[name] - anchor[name] if name in w else naive.update(w, name) - naive.update(anchor, name)
        total += torch.trace(f[0] @ change @ f[1] @ change.T) if isinstance(f, tuple) else (f * change**2).sum()
    return total


@pytest.mark.parametrize("method", ["ewc", "online_ewc"])
@pytest.mark.parametrize("case", ["kronecker lora", "product lora", "factors lora", "factors none", "kronecker none"])
def test_ewc(method, case):
    space, adapter = case.split()
    strength = {"factors none": 3, "kronecker none": 0.5}.get(case, 60)
    online = ["method.gamma=0.5"] if method == "online_ewc" else []
    naive = Naive(
        f"method={method}",
        f"method.space={space}",
        f"adapter={adapter}",
        f"method.strength={strength}",
        "method.labels=observed",
        "method.directions=64",
        *("method.shrinkage=0", "method.calibrate=false"),  # each has tests of its own
        *online,
    )
    terms = []
    for task in range(3):
        naive.fit(
            lambda w: naive.loss(w, task) + strength / 2 * sum(distance(naive, f, w, anchor) for f, anchor in terms)
        )
        fisher = quadratic_form(naive, task, space)
        for name, old in terms.pop()[0].items() if online and terms else ():
            if isinstance(old, tuple):  # only the second task's fold is ever used, so the first weighs 1
                fisher[name] = 0.5 * old[0] + fisher[name][0], (0.5 * old[1] + fisher[name][1]) / 1.5
            else:
                fisher[name] = 0.5 * old + fisher[name]
        terms.append((fisher, naive.w))
    naive.check()
    assert events(naive.run["folder"], "step")[-1]["penalty"] > 5e-4  # so the weights show it


@pytest.mark.parametrize(("adapter", "scenario"), [("lora", "domain"), ("none", "class")])
def test_si(adapter, scenario):
    naive = Naive("method=si", f"adapter={adapter}", "method.strength=5", "method.damping=0.01", scenario=scenario)
    omega, anchor = dict.fromkeys(naive.trained, 0), naive.w
    for task in range(3):
        path = dict.fromkeys(naive.trained, 0)
        for _ in range(STEPS):
            before, gradient = naive.w, naive.gradient(lambda w: naive.loss(w, task))
            naive.step(lambda w: naive.loss(w, task) + 5 / 2 * distance(naive, omega, w, anchor))
            path = {name: path[name] - gradient[name] * (naive.w[name] - before[name]) for name in path}
        omega = {n: omega[n] + path[n].clamp_min(0) / ((naive.w[n] - anchor[n]) ** 2 + 0.01) for n in omega}
        anchor = naive.w
    naive.check()


@pytest.mark.parametrize(("scenario", "softmax"), [*((s, "old") for s in SCENARIOS), ("class", "seen")])
def test_lwf(scenario, softmax):
    naive = Naive(
        "method=lwf", "method.strength=0.7", "method.temperature=3", f"method.softmax={softmax}", scenario=scenario
    )
    for task, (x, _) in enumerate(naive.data):
        teacher = naive.w

        def distillation(w, earlier):
            ours = naive.logits(w, x, earlier, task + (softmax == "seen"))
            theirs = (naive.logits(teacher, x, earlier, task) / 3).softmax(-1)
            return 9 * F.cross_entropy(ours / 3, F.pad(theirs, (0, ours.shape[1] - theirs.shape[1])))

        naive.fit(lambda w: naive.loss(w, task) + 0.7 * sum(distillation(w, earlier) for earlier in range(task)))
    naive.check()


WHOLE_BUFFER = [f"replay.size={3 * ROWS}", f"replay.batch_size={3 * ROWS}"]


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(("method", "weight"), [("method=replay method.strength=0.4", 0.4), ("method=finetune", 1)])
def test_replay(scenario, method, weight):
    naive = Naive(*method.split(), *WHOLE_BUFFER, scenario=scenario)
    for task in range(3):
        naive.fit(lambda w: naive.loss(w, task) + weight * sum(naive.loss(w, t, task + 1) / task for t in range(task)))
    naive.check()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_der_pp(scenario):
    naive = Naive("method=der_pp", "method.strength=0.3", "method.beta=0.6", *WHOLE_BUFFER, scenario=scenario)
    stored = {}

    def rehearsal(w, t, begun):
        logits = naive.logits(w, naive.data[t][0], t, begun)[:, : stored[t].shape[1]]
        return 0.3 * F.mse_loss(logits, stored[t]) + 0.6 * naive.loss(w, t, begun)

    for task, (x, _) in enumerate(naive.data):
        for _ in range(STEPS):
            seen = naive.logits(naive.w, x, task)
            naive.step(lambda w: naive.loss(w, task) + sum(rehearsal(w, t, task + 1) / len(stored) for t in stored))
            stored.setdefault(task, seen)
    naive.check()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_joint(scenario):
    naive = Naive("method=joint", scenario=scenario)
    naive.fit(lambda w: sum(naive.loss(w, task, 3) for task in range(3)) / 3, 3 * STEPS)
    naive.check()
    assert naive.run["matrix"][:2] == [[None] * 3] * 2
    known = {name for name, value in naive.run["metrics"].items() if value is not None}
    assert known == ({"average", "last_accuracy", "macro_f1"} if scenario == "class" else {"average"})


@pytest.mark.parametrize(("adapter", "scenario"), [("lora", "task"), ("none", "domain")])
def test_separate(adapter, scenario):
    naive = Naive("method=separate", f"adapter={adapter}", scenario=scenario)
    first = {name: tensor for name, tensor in naive.w.items() if name.startswith("backbone")}
    for task in range(3):
        naive.w = naive.w | first
        naive.fit(lambda w: naive.loss(w, task))
    naive.check()


@pytest.mark.parametrize(("scenario", "trained"), [("task", "heads."), ("domain", "backbone.layers.1.lora")])
def test_frozen(scenario, trained):
    naive = Naive("method=frozen", scenario=scenario)
    naive.trained = [name for name in naive.trained if name.startswith(trained)]
    for task in range(3):
        naive.fit(lambda w: naive.loss(w, task))
    naive.check()
    assert set(checkpoint(naive.run["folder"])["weights"]) == set(naive.trained)


@pytest.mark.parametrize("scenario", ["domain", "class"])
def test_agem(scenario):
    naive, projected = Naive("method=agem", *WHOLE_BUFFER, scenario=scenario), 0
    for task in range(3):
        for _ in range(STEPS):
            g = naive.gradient(lambda w: naive.loss(w, task))
            r = naive.gradient(lambda w: sum(naive.loss(w, t, task + 1) for t in range(task))) if task else g
            flat_g, flat_r = (torch.cat([tensor.flatten() for tensor in one.values()]) for one in (g, r))
            share = min(0, flat_g @ flat_r / (flat_r @ flat_r))
            naive.w = naive.w | {name: naive.w[name] - LR * (g[name] - share * r[name]) for name in g}
            projected += share < 0
    naive.check()
    assert projected


def test_er_ace():
    naive = Naive("method=er_ace", "method.strength=0.6", *WHOLE_BUFFER, scenario="class")
    for task, (x, y) in enumerate(naive.data):
        absent = torch.tensor([column - 10 * task not in y for column in range(10 * task + 10)])
        for step in range(STEPS):
            stored = range(task + bool(step))  # the task's own rows are there after its first step

            def loss(w):
                new = F.cross_entropy(naive.logits(w, x, task).masked_fill(absent, -torch.inf), y + 10 * task)
                return new + 0.6 * sum(naive.loss(w, t, task + 1) for t in stored) / len(stored)

            naive.step(loss if task else lambda w: naive.loss(w, task))
    naive.check()


def herded(features):
    """All rows, each the one that brings the mean of those so far nearest to that of all."""
    chosen = []
    while free := [row for row in range(len(features)) if row not in chosen]:
        chosen.append(min(free, key=lambda row: (features[[*chosen, row]].mean(0) - features.mean(0)).norm()))
    return chosen


def test_icarl():
    rows_of_a_task = "benchmark.max_train_rows=60"
    naive = Naive("method=icarl", "replay.size=60", "replay.batch_size=60", rows_of_a_task, scenario="class")
    exemplars = {}

    def features(x):
        naive.logits(naive.w, x, 0, signals=(signals := {}))
        return F.normalize(signals[naive.layers[0]][1].relu(), dim=1)

    for task, (x, y) in enumerate(naive.data):
        rows = torch.cat([x, *exemplars.values()])
        targets = F.pad(F.one_hot(y + 10 * task, 10 * task + 10).double(), (0, 0, 0, len(rows) - len(x)))
        if task:
            targets[:, : 10 * task] = naive.logits(naive.w, rows, task, task).sigmoid()
        scale = len(rows) / len(x)  # the paper's mean is over the task's rows and the exemplars together
        naive.fit(lambda w: scale * F.binary_cross_entropy_with_logits(naive.logits(w, rows, task), targets))
        exemplars |= {10 * task + label: x[y == label][herded(features(x[y == label]))] for label in range(10)}
        exemplars = {label: own[: 60 // len(exemplars)] for label, own in exemplars.items()}
    naive.check()

    means = F.normalize(torch.stack([features(own).mean(0) for own in exemplars.values()]), dim=1)
    network, distances = perdure.load(naive.run["folder"]).network, torch.cdist(features(x), means)
    predicted = network.scores(network.features({"x": x}), naive.run["tasks"]).argmax(1, keepdim=True)
    torch.testing.assert_close(distances.gather(1, predicted)[:, 0], distances.amin(1), rtol=0, atol=1e-4)
    assert naive.run["cost"]["stored_examples"] == 60
