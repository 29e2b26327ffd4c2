"""Task-incremental Split MNIST with Avalanche's EWC: `avalanche_mnist.py MNIST_DIR DEVICE transforms|tensors`.

With `transforms` it reads torchvision's MNIST, as Avalanche's own SplitMNIST does. `tensors` prepares all rows once.
"""

import gzip
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import MultiHeadClassifier, MultiTaskModule
from avalanche.training import EWC
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.utils.data import Dataset, TensorDataset
from torchvision import datasets, transforms

folder, device, source = Path(sys.argv[1]), *sys.argv[2:]
root = tempfile.TemporaryDirectory()
Path(root.name, "MNIST/raw").mkdir(parents=True)
for file in folder.glob("*.gz"):
    Path(root.name, "MNIST/raw", file.stem).write_bytes(gzip.decompress(file.read_bytes()))


def read(train: bool, rows: int) -> Dataset:
    steps = [transforms.Pad(2), transforms.ToTensor(), transforms.Normalize(0.1, 0.2752)]
    data = datasets.MNIST(root.name, train, transforms.Compose(steps))
    data.data, data.targets = data.data[:rows], data.targets[:rows]
    if source == "transforms":
        return data
    prepared = TensorDataset((nn.functional.pad(data.data, [2] * 4) / 255 - 0.1) / 0.2752, data.targets)
    prepared.targets = data.targets.tolist()
    return prepared


class Perceptron(MultiTaskModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1024, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU())
        self.classifier = MultiHeadClassifier(400)

    def forward_single_task(self, x: torch.Tensor, task_label: int) -> torch.Tensor:
        return self.classifier(self.layers(x.flatten(1)), task_label)


began = time.perf_counter()
torch.manual_seed(0)
# As many training rows as perdure has left when it has set a tenth aside for validation.
tasks = nc_benchmark(
    read(True, 54_000), read(False, 10_000), 5, True, shuffle=False, class_ids_from_zero_in_each_exp=True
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
