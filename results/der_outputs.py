"""DER++ on Split MNIST in plain PyTorch, with all ten outputs from the start or with outputs that come with their task.

python results/der_outputs.py DIR
"""

import random
import sys

import numpy as np
import torch
from plain_mnist import mlp, read
from torch.nn import functional as F

ALPHA, LR, BUFFER, DRAWN, BATCH = 0.2, 0.03, 200, 128, 10


def accuracy(seed, all_outputs):
    torch.manual_seed(seed)
    random.seed(seed)
    model = mlp()
    optimizer, met = torch.optim.SGD(model.parameters(), LR), 0
    kept, logits = torch.zeros(BUFFER, dtype=torch.long), torch.full((BUFFER, 10), torch.nan)  # NaN: no such output yet
    for task in range(5):
        width, own = 10 if all_outputs else 2 * task + 2, torch.nonzero(task == Y // 2)[:, 0]
        for rows in own[torch.randperm(len(own))].split(BATCH):
            first, second = (torch.randperm(min(met, BUFFER))[:DRAWN] for _ in range(2))
            outputs = model(X[torch.cat([rows, kept[first], kept[second]])])[:, :width]
            new, for_logits, for_labels = outputs.split([len(rows), len(first), len(second)])
            loss = F.cross_entropy(new, Y[rows])
            if met:
                known = ~logits[first, :width].isnan()
                errors = (for_logits - logits[first, :width].nan_to_num()).square() * known
                loss += ALPHA * (errors.sum(1) / known.sum(1)).mean() + F.cross_entropy(for_labels, Y[kept[second]])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            for row, seen in zip(rows, new.detach(), strict=True):
                if (slot := met if met < BUFFER else random.randint(0, met)) < BUFFER:
                    kept[slot], logits[slot, :width] = row, seen
                met += 1
    return 100 * (model(TEST_X).argmax(1) == TEST_Y).float().mean().item()


(X, Y), (TEST_X, TEST_Y) = read(sys.argv[1], "train"), read(sys.argv[1], "t10k")
for all_outputs in (True, False):
    scores = [accuracy(seed, all_outputs) for seed in range(3)]
    print(f"all outputs from the start: {all_outputs}", f"{np.mean(scores):.2f}", *(f"{s:.1f}" for s in scores))
