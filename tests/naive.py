"""A run as one would write it by hand: whole-task batches, plain SGD, and a gradient for each example."""

import torch
from torch.nn import functional as F

import perdure
from perdure.building import components
from perdure.building.config import parse
from perdure.configuration.loader import Loader
from perdure.configuration.settings import resolve
from perdure.system.seeding import reseed
from support import checkpoint

ROWS, STEPS, LR, WIDTH = 20, 4, 0.2, 6
PLAIN = [
    *("benchmark.n_tasks=3", f"benchmark.max_train_rows={ROWS}", "benchmark.max_test_rows=10", "growth=none"),
    *(f"model.hidden=[{WIDTH}]", "model.pretrain_steps=0", "guard=none", "schedule=constant"),
    *("optimizer=sgd", "optimizer.momentum=0", f"optimizer.lr={LR}", f"train.steps_per_task={STEPS}"),
]
SCENARIOS = {
    "domain": [],
    "task": ["benchmark.scenario=task"],
    "class": [
        "benchmark.scenario=class",
        "benchmark.repeated_labels=apart",
        "head=linear",
        "benchmark.train_logits=seen",
    ],
}


class Naive:
    """`w` starts as the run's first weights. `check` compares it with the run's last."""

    def __init__(self, *overrides, scenario="domain"):
        self.scenario, overrides = scenario, [*PLAIN, *SCENARIOS[scenario], *overrides]
        self.run = perdure.run(overrides)
        config = parse(resolve(Loader().compose(overrides)))
        tasks = components.load_tasks(config)
        self.data = [(task.train.x, task.train.targets) for task in tasks]
        network = components.build(config, tasks).network
        for task in tasks:
            reseed(config.seed, "head", task.name)
            network.add_head(task.name, 10)
        self.w = {name: tensor.double() for name, tensor in network.state_dict().items()}
        self.trained = [name for name in self.w if ".base." not in name]
        self.layers = [f"backbone.layers.{i}" for i in range(2 if scenario == "domain" else 1)]

    def update(self, w, layer):
        return 2 * w[f"{layer}.lora_B"] @ w[f"{layer}.lora_A"]

    def logits(self, w, x, task, begun=None, signals=None):
        x = x.double()
        for layer in self.layers:
            if f"{layer}.weight" in w:
                y = F.linear(x, w[f"{layer}.weight"], w[f"{layer}.bias"])
            else:
                y = F.linear(x, w[f"{layer}.base.weight"] + self.update(w, layer), w[f"{layer}.base.bias"])
            if signals is not None:
                signals[layer] = x, y
            x = y if layer == "backbone.layers.1" else y.relu()
        if self.scenario == "domain":
            return x
        heads = [task] if self.scenario == "task" else range(begun or task + 1)
        return torch.cat([F.linear(x, w[f"heads.{h}.weight"], w[f"heads.{h}.bias"]) for h in heads], -1)

    def loss(self, w, task, begun=None, rows=slice(None), signals=None):
        x, y = self.data[task]
        offset = 10 * task if self.scenario == "class" else 0
        return F.cross_entropy(self.logits(w, x[rows], task, begun, signals), y[rows] + offset)

    def live(self):
        return {name: tensor.clone().requires_grad_() for name, tensor in self.w.items()}

    def gradient(self, function):
        w = self.live()
        found = torch.autograd.grad(function(w), [w[name] for name in self.trained], materialize_grads=True)
        return dict(zip(self.trained, found, strict=True))

    def step(self, function):
        self.w = self.w | {name: self.w[name] - LR * g for name, g in self.gradient(function).items()}

    def fit(self, function, steps=STEPS):
        for _ in range(steps):
            self.step(function)

    def check(self):
        for name, tensor in checkpoint(self.run["folder"])["weights"].items():
            torch.testing.assert_close(tensor.double(), self.w[name], rtol=0, atol=2e-6)
