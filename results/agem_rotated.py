"""A-GEM on Rotated MNIST in plain PyTorch, on the angles that perdure draws for each seed.

python results/agem_rotated.py DIR bilinear|nearest FIRST_SEED LAST_SEED
"""

import math
import random
import sys

import torch
from plain_mnist import mlp, read
from torch.nn import functional as F

from perdure.benchmarks.builders import RANDOM_ANGLES
from perdure.system.seeding import numpy_stream

TASKS, LR, BUFFER, BATCH = 20, 0.1, 200, 128


def rotated(images, degrees):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    grid = F.affine_grid(torch.tensor([[[cos, -sin, 0], [sin, cos, 0]]]), [1, 1, 28, 28], align_corners=False)
    return F.grid_sample(images.view(1, -1, 28, 28), grid, mode=sys.argv[2], align_corners=False).view(-1, 784)


def accuracy(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    angles = (numpy_stream(seed, "angles").permutation(RANDOM_ANGLES)[:TASKS] / 10).tolist()
    model, kept, met = mlp(), [], 0
    weights = list(model.parameters())

    def gradient(x, y):
        return torch.cat([g.flatten() for g in torch.autograd.grad(F.cross_entropy(model(x), y), weights)])

    for angle in angles:
        images = rotated(X, angle)
        stored = [torch.stack(column) for column in zip(*kept, strict=True)]
        for rows in torch.randperm(len(X)).split(BATCH):
            step = gradient(images[rows], Y[rows])
            if kept:
                drawn = torch.randperm(len(kept))[:BATCH]
                reference = gradient(*(column[drawn] for column in stored))
                step -= min(0, step @ reference) / (reference @ reference) * reference
            for weight, part in zip(weights, step.split([w.numel() for w in weights]), strict=True):
                weight.data.sub_(part.view_as(weight), alpha=LR)
        for row in torch.randperm(len(X))[:BATCH]:  # as in the published code, a task offers one batch to a reservoir
            if (slot := met if met < BUFFER else random.randint(0, met)) < BUFFER:
                kept[slot : slot + 1] = [(images[row].clone(), Y[row])]
            met += 1
    with torch.no_grad():
        scores = [(model(rotated(TEST_X, angle)).argmax(1) == TEST_Y).float().mean() for angle in angles]
    return 100 * torch.stack(scores).mean().item()


(X, Y), (TEST_X, TEST_Y) = read(sys.argv[1], "train"), read(sys.argv[1], "t10k")
for seed in range(int(sys.argv[3]), int(sys.argv[4]) + 1):
    print(f"seed {seed}: {accuracy(seed):.1f}", flush=True)
