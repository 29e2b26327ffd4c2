"""Task-incremental Split MNIST with Avalanche's EWC, from tensors in memory: `avalanche_mnist.py MNIST_DIR DEVICE`."""

import gzip
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch._dynamo
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import MultiHeadClassifier, MultiTaskModule
from avalanche.training import EWC
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.utils.data import TensorDataset

folder, device = Path(sys.argv[1]), sys.argv[2]


def read(split: str, rows: int) -> TensorDataset:
    pixels, labels = (
        np.frombuffer(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    x = torch.tensor(np.pad(pixels.reshape(-1, 28, 28)[:rows], [(0, 0), (2, 2), (2, 2)])).flatten(1)
    data = TensorDataset((x / 255 - 0.1) / 0.2752, torch.tensor(labels[:rows]).long())
    data.targets = labels[:rows].tolist()
    return data


class Perceptron(MultiTaskModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1024, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU())
        self.classifier = MultiHeadClassifier(400)

    def forward_single_task(self, x: torch.Tensor, task_label: int) -> torch.Tensor:
        return self.classifier(self.layers(x), task_label)


began = time.perf_counter()
torch.manual_seed(0)
# As many training rows as perdure has left when it has set a tenth aside for validation.
tasks = nc_benchmark(
    read("train", 54_000), read("t10k", 10_000), 5, True, shuffle=False, class_ids_from_zero_in_each_exp=True
)
model = Perceptron()
strategy = EWC(
    model=model,
    optimizer=torch.optim.Adam(model.parameters(), 1e-3),
    criterion=nn.CrossEntropyLoss(),
    ewc_lambda=1e6,
    train_mb_size=128,
    train_epochs=4,
    eval_mb_size=1024,
    device=device,
    evaluator=EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
)
for number, task in enumerate(tasks.train_stream):
    strategy.train(task)
    scores = list(strategy.eval(tasks.test_stream[: number + 1]).values())
print(json.dumps({"seconds": time.perf_counter() - began, "average": sum(scores) / len(scores)}))
