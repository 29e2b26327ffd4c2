"""`method=der_pp`: Dark Experience Replay++ (Buzzega et al. 2020), which rehearses logits as well as labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from perdure.errors import InputError, check_range
from perdure.fisher.signals import evaluation_mode
from perdure.methods.base import Method
from perdure.methods.rehearsal import Rehearsal, ReplaySettings
from perdure.methods.reservoir import Reservoir
from perdure.tasks.objectives import IGNORED
from perdure.training.module import TaskModule
from perdure.training.protocol import Learner

Memory = dict[str, Tensor]  # one row's "logits" [terms, width]; for a language model, and their "columns"


@dataclass(eq=False)
class DarkReplay(Method):
    """Adds α·mean((z − z*)²) on one draw from the buffer as "logits", and β × the loss on another as "replay".

    α is `strength`. Rows enter the buffer as they are met, with the logits z* that the model gave just before
    that step. Classes that came later have no stored logit, and are left out of the mean.
    """

    strength: float = 0.5
    beta: float = 0.5
    top_logits: int = 64  # a vocabulary of logits for every token would outweigh the model

    def __post_init__(self) -> None:
        check_range("method.strength", self.strength, at_least=0)
        check_range("method.beta", self.beta, at_least=0)
        check_range("method.top_logits", self.top_logits, at_least=1)
        self.memories: dict[int, Memory] = {}
        self._after_step: tuple[Reservoir, dict[int, Memory]] | None = None

    def rehearsal(self, settings: ReplaySettings) -> Rehearsal:
        if not settings.size:
            raise InputError("method=der_pp needs a buffer, and replay.size is 0. Raise it.")
        self._rehearsal = Rehearsal(settings, self.beta, fills_itself=False)
        return self._rehearsal

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        assert isinstance(pl_module, TaskModule)
        if self._after_step is None:
            self._after_step = self._admit(pl_module)
        if self.memories and self.strength:
            share = self._rehearsal.draw(pl_module, batch.part, "logits")
            errors = []
            for row, logits in zip(share.rows.tolist(), self._logits(pl_module, share.rows), strict=True):
                memory = self.memories[row]
                if "columns" in memory:
                    logits = logits.gather(1, memory["columns"].long())
                errors.append((logits[:, : memory["logits"].shape[1]] - memory["logits"]).square().mean(1))
            pl_module.add_loss("logits", self.strength * share.weight * torch.cat(errors).mean())

    def on_step_end(self, trainer: Trainer, learner: Learner) -> None:
        after, self._after_step = self._after_step, None
        if after is not None and not learner.step.skipped:
            self._rehearsal.buffer, admitted = after
            known = self.memories | admitted
            self.memories = {row: known[row] for row in self._rehearsal.buffer.rows.tolist()}

    @torch.no_grad()
    def _admit(self, learner: TaskModule) -> tuple[Reservoir, dict[int, Memory]]:
        """Every rank looks at all of the step's newcomers, which are few, so that all keep the same buffer."""
        buffer = self._rehearsal.offered(self._rehearsal.first_row + learner.plan.indices(learner.cursor.step))
        # Not only the step's rows: a buffer that `init_from` took over from another method has no logits yet.
        new = np.array([row for row in buffer.rows.tolist() if row not in self.memories])
        memories = {}
        for start in range(0, len(new), learner.settings.batch_size):
            rows = new[start : start + learner.settings.batch_size]
            with evaluation_mode(learner.network):
                found = self._logits(learner, rows)
            for row, logits in zip(rows.tolist(), found, strict=True):
                memories[row] = {"logits": logits.clone()}
                if learner.network.generative:
                    top = logits.topk(min(self.top_logits, logits.shape[1]))
                    memories[row] = {"logits": top.values, "columns": top.indices.int()}
        return buffer, memories

    def _logits(self, learner: TaskModule, rows: np.ndarray) -> list[Tensor]:
        """[terms, width] for each of the sorted `rows`."""
        mixture = self._rehearsal.pool.mixture(rows).to(learner.device)
        found: list[Tensor] = []
        for (view, batch), features in zip(mixture.pieces, learner.scorer.mixed_features(mixture), strict=True):
            outputs = learner.scorer.read(view, features)
            if outputs.dim() == 2:
                found += outputs.split(1)
            else:
                real = batch.targets != IGNORED
                found += outputs[real].split(real.sum(1).tolist())
        return found

    def state_dict(self) -> dict[str, Any]:
        return {"memories": self.memories}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.memories, self._after_step = state_dict["memories"], None
