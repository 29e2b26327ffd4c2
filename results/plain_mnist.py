"""MNIST and the MLP of Buzzega et al. 2020, for the checks in plain PyTorch."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn


def read(data_dir, split):
    def content(name, header):
        return np.frombuffer(gzip.decompress(Path(data_dir, "mnist", name).read_bytes()), np.uint8)[header:]

    images, labels = content(f"{split}-images-idx3-ubyte.gz", 16), content(f"{split}-labels-idx1-ubyte.gz", 8)
    return torch.tensor(images).view(-1, 784) / 255, torch.tensor(labels).long()


def mlp():
    model = nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10))
    for name, parameter in model.named_parameters():
        (nn.init.zeros_ if name.endswith("bias") else nn.init.xavier_uniform_)(parameter)
    return model
