"""EWC++ over 15 tasks on the q and v layers of Llama-7B's 32 blocks: `fisher_state.py DEVICE`.

The frozen weights are stand-ins that take no memory or time. Adapters, activations and statistics are full size.
"""

import json
import sys

import torch
from torch import nn

from perdure.callbacks import EWCPlusPlus, Learner, Likelihoods
from perdure.distributed import memory
from perdure.lightning.step_callback import context_of
from perdure.lora import inject

WIDTH, BLOCKS, TASKS, BATCH = 4096, 32, 15, (4, 256)
device = torch.device(sys.argv[1])


class StandIn(nn.Linear):
    def __init__(self) -> None:
        super().__init__(1, 1, bias=False)
        self.weight = nn.Parameter(torch.ones(1, 1, device=device).expand(WIDTH, WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x / 2


class Model(Learner):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.ModuleList(nn.ModuleDict({"q": StandIn(), "v": StandIn()}) for _ in range(BLOCKS))
        inject(self.network, ["q", "v"])

    def log_likelihoods(self, batch: torch.Tensor, sampled: bool) -> Likelihoods:
        for block in self.network:
            batch = block["q"](batch) + block["v"](batch)
        return Likelihoods(-batch.square().mean((1, 2)))


def peak() -> int:
    return memory.peak_gpu_bytes(device) or memory.peak_bytes()


model, method, stored = Model().to(device), EWCPlusPlus(every=1, directions=16, shrinkage=0), []
model.log_likelihoods(torch.randn(*BATCH, WIDTH, device=device), False).values.sum().backward()
of_a_step = peak()
for task in range(TASKS):
    # The first and the last tasks are measured twice at full size; the others only have to be there.
    for shape in [BATCH] * 2 if task in (0, TASKS - 1) else [(1, 32)]:
        method.loss_terms(context_of(model), torch.randn(*shape, WIDTH, device=device))
        method.after_step(context_of(model))
    method.on_task_end(model)
    stored.append(method.state_size(context_of(model)))
print(json.dumps({"first": stored[0], "last": stored[-1], "collecting": peak() - of_a_step}))
