"""Where a run stands and what it has learned, and that as a checkpoint."""

from dataclasses import asdict
from typing import Any, Literal

import torch

from perdure.experiment.config import RunConfig
from perdure.experiment.parts import Parts
from perdure.experiment.recorder import Recorder
from perdure.growth import structure
from perdure.lora import lora_layers
from perdure.results.record import Record
from perdure.seeding import reseed
from perdure.tasks.sequence import Stage
from perdure.training import state
from perdure.training.module import Cursor, TaskModule
from perdure.training.tensor_tree import snapshot
from perdure.training.validation import KeepBest

CHECKPOINT_FORMAT = 1

Phase = Literal["waiting", "training", "scoring"]


class RunState:
    """Between any two steps or phases, `state_dict` holds all that the rest of the run depends on."""

    def __init__(
        self, config: RunConfig, parts: Parts, record: Record, device: torch.device, started: float, warnings: list[str]
    ) -> None:
        self.config, self.parts, self.device = config, parts, device
        self.network, self.sequence = parts.network, parts.sequence
        self.module = TaskModule(
            self.network,
            config.train,
            config.schedule,
            config.optimizer.lr,
            config.trainer,
            config.seed,
        ).to(device)
        self.rehearsal = config.method.rehearsal(config.replay)
        self.recorder = Recorder(config, parts, self.module, record, started, warnings)
        self.best = KeepBest(self._learning_state)
        self.index = 0  # of the task that is next, or of the first new one in the stage under way
        self.phase: Phase = "waiting"
        self._event_bytes = 0
        self._first_ranks = [layer.rank for layer in lora_layers(self.network).values()]
        self._objectives = {task.name: asdict(task.objective) for task in self.sequence.tasks}
        self._add_heads(begun=0)
        self._new_optimizer({})

    def _set_stage(self, cursor: Cursor) -> Stage:
        method = self.config.method
        stage = self.sequence.stage(method.stage(self.index, len(self.sequence.tasks)))
        self._add_heads(begun=stage.tasks.stop)
        self.module.set_stage(stage, cursor, all_heads=method.trains_all_heads or self.rehearsal.settings.size > 0)
        self.rehearsal.set_stage(self.module)
        return stage

    def _roll_back(self) -> int:
        """Restore the best weights with their moments and method state. Returns how many steps that undid."""
        if self.best.state is None:
            return 0
        self._load_learning(self.best.state)
        return self.module.cursor.step - self.best.state["cursor"]["step"]

    def _add_heads(self, begun: int) -> None:
        for name in self.sequence.heads(begun):
            if name not in self.network.head_names:
                reseed(self.config.seed, "head", name)
                self.network.add_head(name, len(self.sequence.head_labels[name]))
        self.recorder.count_parameters()

    def _new_optimizer(self, moments: state.Moments) -> None:
        self.module.optimizer = self.config.optimizer.build([p for p in self.network.parameters() if p.requires_grad])
        state.load_moments(self.network, self.module.optimizer, moments)

    def _learning_state(self) -> dict[str, Any]:
        """What a roll-back to the best weights restores."""
        backbone = self.network.backbone
        return {
            "format": CHECKPOINT_FORMAT,
            "task": self.index,
            "cursor": asdict(self.module.cursor),
            "structure": list(self.network.history),
            "weights": self.module.trained_weights(),
            "trainable": [name for name, parameter in backbone.named_parameters() if parameter.requires_grad],
            "moments": state.moments(self.network, self.module.optimizer),
            "method": self.config.method.state_dict(),
            "replay": self.rehearsal.state_dict(),
        }

    def state_dict(self) -> dict[str, Any]:
        self.recorder.tick()
        config = self.config
        return self._learning_state() | {
            "phase": self.phase,
            "first_ranks": self._first_ranks,
            "heads": self.sequence.head_labels,
            "objectives": self._objectives,
            "adapter_per_task": config.method.adapter_per_task,
            "guard": config.guard.state_dict(),
            "growth": config.growth.state_dict(),
            "record": self.recorder.record.state_dict(),
            "event_bytes": self.recorder.events.size(),
            "best": self.best.state_dict() if self.phase == "training" else None,
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self.index, self.phase, self._event_bytes = stored["task"], stored["phase"], stored["event_bytes"]
        self.recorder.record = Record.from_state_dict(stored["record"])
        structure.rebuild(self.network, stored["structure"])
        # Growth and merging change ranks. Another rank to start from is a mismatch, which loading will name.
        state.fit_adapters(self.network, stored["weights"], grown=stored["first_ranks"] == self._first_ranks)
        self._add_heads(begun=self.index)
        self.rehearsal.load_state_dict(stored["replay"])  # before the stage, whose priorities come from its seed
        if self.phase != "waiting":
            self._set_stage(Cursor(**stored["cursor"]))
        self._load_learning(stored)
        for key, callback in (
            ("guard", self.config.guard),
            ("growth", self.config.growth),
            ("best", self.best),
        ):
            if stored[key]:
                callback.load_state_dict(stored[key])

    def _load_learning(self, stored: dict[str, Any]) -> None:
        state.put_weights(self.network, stored["weights"])
        if stored.get("trainable"):  # a method may have chosen them at the start of a task that is now resumed
            trainable = set(stored["trainable"])
            for name, parameter in self.network.backbone.named_parameters():
                parameter.requires_grad_(name in trainable)
        self._new_optimizer(stored["moments"])
        if stored["method"]:
            self.config.method.load_state_dict(snapshot(stored["method"]))
            self.config.method.move_to(self.device)
        self.rehearsal.load_state_dict(stored["replay"])
