"""Tasks and callbacks such as a user would give in Python."""

from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch.utils.data import TensorDataset

from perdure.analysis.comparison import compare_folders

SHORT = ["train.steps_per_task=4", "train.batch_size=9"]


def tensor_tasks(*shape):
    """Two tasks, in an order that is not their names'. The 28 rows that train leave a last batch of one."""
    draw = torch.Generator().manual_seed(0)

    def rows(count):
        labels, x = torch.arange(count) % 2, torch.randn(count, *(shape or [4]), generator=draw)
        return TensorDataset((x.movedim(0, -1) + labels).movedim(-1, 0), labels)

    return {name: {"train": rows(28), "validation": rows(6), "test": rows(10)} for name in "za"}


def groups(folder):
    """The names of the runs that `perdure compare` pools."""
    found = (group for section in compare_folders([Path(folder)]).sections for group in section.groups)
    return sorted(sorted(run.folder.name for run in group.runs) for group in found)


class Counter(Callback):
    """With `decay`, what it does to the weights depends on its state."""

    def __init__(self, decay=0.0):
        self.decay, self.batches = decay, 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches += 1
        self.log("batches", self.batches)
        for parameter in module.network.heads.parameters():
            parameter.data *= 1 - self.decay / self.batches

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state_dict):
        self.batches = state_dict["batches"]
