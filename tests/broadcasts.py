"""A callback for runs on several ranks."""

from pathlib import Path

import torch
from lightning.pytorch import Callback


class NoBroadcasts(Callback):
    """Fails if DDP writes to any buffer, which in torch 2.11 breaks existing graphs. Saves each rank's."""

    def __init__(self, folder):
        self.folder = folder

    def on_train_start(self, trainer, module):
        assert not trainer.strategy.model.will_sync_module_buffers()

    def on_train_end(self, trainer, module):
        torch.save(dict(module.named_buffers()), Path(self.folder, f"buffers-{trainer.global_rank}.pt"))
