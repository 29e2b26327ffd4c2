"""Computing the part of a network that never changes once for each row, instead of at every pass."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from perdure.data.rows import Encoded
from perdure.evaluation.scoring import Scorer
from perdure.fisher.signals import evaluation_mode
from perdure.system.seeding import borrowed_generators, generator_states
from perdure.tasks.sequence import TaskSequence

_BUDGET_BYTES = 2**30  # of main memory; splits beyond it are computed as usual


def remember_prefix(sequence: TaskSequence, scorer: Scorer, trains_in_evaluation_mode: bool) -> None:
    """Let the tasks' splits give the prefix's states with their inputs. Training rows, only if it has no dropout."""
    first = sequence.tasks[-1].splits["train"]
    lengths = first.lengths()
    unlike = np.arange(1) if lengths is None else np.array([lengths.argmax(), lengths.argmin()])
    probe = _on(scorer, first.inputs(unlike))
    states = _states(scorer, probe)
    if states is None or not _stand_in_for_the_prefix(scorer, probe, states):
        return
    splits = ["test", "validation"]
    if trains_in_evaluation_mode or repeats_in_training(scorer, first):
        splits.append("train")
    left = _BUDGET_BYTES
    for split in splits:
        for task in (task for task in sequence.tasks if split in task.splits):
            rows = task.splits[split]
            if rows.augmented(0) is not rows:  # no two steps see the same
                continue
            lengths = rows.lengths()
            size = len(rows) * states[0].nbytes
            if lengths is not None:
                size = int(lengths.sum()) * states[0, 0].nbytes
            if size <= left:
                left -= size
                task.splits[split] = _WithStates(rows.targets, rows, scorer.batches(rows), lambda x: _states(scorer, x))


def forget_prefix(sequence: TaskSequence) -> None:
    """The states stand for the blocks that were frozen when they were remembered, and for no others."""
    for task in sequence.tasks:
        task.splits |= {name: rows.rows for name, rows in task.splits.items() if isinstance(rows, _WithStates)}


def _on(scorer: Scorer, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to(scorer.device) for name, tensor in inputs.items()}


@torch.no_grad()
def _states(scorer: Scorer, inputs: Mapping[str, Tensor]) -> Tensor | None:
    with evaluation_mode(scorer.network), scorer.hardware.autocast(scorer.device):
        states = scorer.network.prefix_states(_on(scorer, inputs))
    return None if states is None else states.cpu()


@torch.no_grad()
def _stand_in_for_the_prefix(scorer: Scorer, inputs: dict[str, Tensor], states: Tensor) -> bool:
    """Not in a model that pads its rows further itself, reads its padding, or hands more than states along."""
    states = states.to(scorer.device)
    if (mask := inputs.get("attention_mask")) is not None:
        if mask.shape != states.shape[:2]:
            return False
        states = states * mask.unsqueeze(-1)
    with evaluation_mode(scorer.network):
        return torch.allclose(scorer.features(inputs | {"prefix_states": states}), scorer.features(inputs), atol=1e-5)


@torch.no_grad()
def repeats_in_training(scorer: Scorer, rows: Encoded) -> bool:
    """Whether the prefix draws no random number in training mode."""
    network, inputs = scorer.network, _on(scorer, rows.inputs(np.arange(1)))
    if any(isinstance(module, torch.nn.modules.batchnorm._BatchNorm) for module in network.modules()):
        return False

    with evaluation_mode(network), borrowed_generators():
        before = generator_states()
        with scorer.hardware.autocast(scorer.device):
            network.train().prefix_states(inputs)
        network.eval()
        return torch.equal(before, generator_states())


@dataclass
class Precomputed(Encoded):
    """Stands for `rows`, and gives as their inputs what a frozen model has made of them."""

    rows: Encoded

    def keys(self) -> Iterable[bytes]:
        return self.rows.keys()

    def lengths(self) -> np.ndarray | None:
        return self.rows.lengths()

    def truncated_rows(self) -> int:
        return self.rows.truncated_rows()


@dataclass
class _WithStates(Precomputed):
    batches: list[np.ndarray]
    compute: Callable[[Mapping[str, Tensor]], Tensor | None] = field(repr=False)

    @cached_property
    def _by_row(self) -> dict[int, Tensor]:
        """All at once and in scoring's own batches, so that their last bits depend on no step, rank or resumption."""
        found, lengths = {}, self.rows.lengths()
        for indices in self.batches:
            states = self.compute(self.rows.inputs(indices))
            assert states is not None
            for row, own in zip(indices.tolist(), states, strict=True):
                found[row] = (own if lengths is None else own[: lengths[row]]).clone()
        return found

    def inputs(self, indices: np.ndarray) -> dict[str, Tensor]:
        states = pad_sequence([self._by_row[row] for row in indices.tolist()], batch_first=True)
        return self.rows.inputs(indices) | {"prefix_states": states}

    def decodes_images(self) -> bool:
        return self.rows.decodes_images() and bool(self._by_row)  # computed now, as a worker cannot run the model
