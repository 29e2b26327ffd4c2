"""Where a run stands and what it has learned, and that as a checkpoint."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Any, ClassVar, Literal

from lightning.pytorch import Callback

from perdure.benchmarks.files import TaskFiles
from perdure.building.components import RunComponents
from perdure.building.config import RunConfig
from perdure.building.user_callbacks import UserCallbacks
from perdure.checkpointing.tensor_tree import ImmutableState
from perdure.evaluation.scoring import Scorer
from perdure.features.calibrating import Calibrator
from perdure.features.head_fitting import HeadFitter
from perdure.growth.freezing import FrozenGrowth
from perdure.growth.lent_ranks import Loan
from perdure.lightning.module import TaskModule
from perdure.lightning.trainer import fit
from perdure.lightning.validation import KeepBest
from perdure.lora import lora_layers
from perdure.recording.recorder import Recorder
from perdure.state import learning_state, rehearsed_rows
from perdure.storage.record import Record
from perdure.system.errors import InputError
from perdure.system.seeding import reseed
from perdure.tasks.sequence import Stage
from perdure.training.loop import StepParticipant, in_order
from perdure.training.replay_share import buffer_for
from perdure.training.run_context import Cursor, RunContext

CHECKPOINT_FORMAT = 1
STREAM_STATE_FORMAT = 1  # of what a stream adds to a checkpoint, under "stream"

Phase = Literal["waiting", "training", "scoring"]


class RunState:
    """Between any two steps or phases, `state_dict` holds all that the rest of the run depends on."""

    scorer_type: ClassVar[type[Scorer]] = Scorer
    context_type: ClassVar[type[RunContext]] = RunContext
    recorder_type: ClassVar[type[Recorder]] = Recorder

    def __init__(
        self, config: RunConfig, components: RunComponents, record: Record, started: float, warnings: list[str]
    ) -> None:
        self.config, self.components, self.sequence = config, components, components.sequence
        self.network = components.network.to(config.trainer.device())
        scorer = self.scorer_type(self.network, config.trainer, config.train.eval_batch_size)
        by_task = {task.name: config.training_of(task.name, task.kind) for task in self.sequence.tasks}
        self.context = context = self.context_type(
            scorer,
            config.optimizer_for(own.objective for own in by_task.values()),
            config.schedule,
            config.seed,
            config.stream,
            config.train,
            by_task,
            objective=config.objective,
        )
        context.heads_go_with_weights = config.method.adapter_per_task
        context.weights_are_set_aside = config.method.replaces_weights
        self._buffer = context.buffer = buffer_for(config.method.rehearsal(config.replay), context)
        context.replay_share = self._buffer.rehearsal.settings.share
        config.method.follow_resets(context)
        self.module = TaskModule(context)
        self.recorder = self.recorder_type(config, components, context, record, started, warnings)
        self.frozen_growth = FrozenGrowth()
        #: The ranks that the task under way has been lent.
        self.loan: Loan | None = None
        self.recorder.once_trained = self.frozen_growth.names
        self.head_fitter = HeadFitter(scorer, self.sequence)
        method = config.method
        self.calibrator = Calibrator(scorer, self.sequence.scenario, method.adapter_per_task, method.router is not None)
        self.best = KeepBest(self._learning_state)
        self.user_callbacks = UserCallbacks(config.callbacks)
        self.index = 0  # of the task that is next, or of the first new one in the stage under way
        self.phase: Phase = "waiting"
        #: While a language model learns a task, what `evaluation.drift` has kept of it from before.
        self.before_task: ImmutableState | None = None
        self._event_bytes = 0
        self._first_ranks = [layer.rank for layer in lora_layers(self.network).values()]
        self._objectives = {task.name: asdict(task.kind) for task in self.sequence.tasks}
        self._add_heads(begun=0)
        context.new_optimizer({})

    def _next_stage(self) -> range:
        return self.config.method.stage(self.index, len(self.sequence.tasks))

    def is_frozen(self) -> bool:
        """Whether the features stay as they are. A method without that promise might change even a frozen weight."""
        return self.config.method.leaves_base_alone and not self.network.backbone_trains()

    def _set_stage(self, cursor: Cursor) -> Stage:
        stage = self.sequence.stage(self._next_stage())
        self._add_heads(begun=stage.tasks.stop)
        self.context.set_stage(stage, cursor, all_heads=self.config.method.trains_all_heads or self._buffer.size > 0)
        self._buffer.set_stage()
        return stage

    def fit(
        self,
        logs: Sequence[StepParticipant] = (),
        callbacks: Sequence[StepParticipant | Callback] = (),
        observers: Sequence[StepParticipant] = (),
    ) -> None:
        """Take the task's remaining steps, unless an observer stops the Trainer. The arguments are `in_order`'s."""
        config = self.config
        participants = in_order(config.method, config.guard, logs=logs, callbacks=callbacks, observers=observers)
        fit(self.module, config.trainer, participants)

    def roll_back(self) -> int:
        """Restore the best weights with their moments and method state. Returns how many steps that undid."""
        if self.best.state is None:
            return 0
        learning_state.restore(self.context, self.config.method, self.best.state)
        return self.context.cursor.step - self.best.state["cursor"]["step"]

    def _add_heads(self, begun: int) -> None:
        for name in self.sequence.heads(begun):
            if name not in self.network.heads.sizes:
                reseed(self.config.seed, "head", name)
                self.network.add_head(name, len(self.sequence.head_labels[name]))
                self._start_biases(name)
        self.recorder.count_parameters()

    def _start_biases(self, head: str) -> None:
        """By the rows of the head's own task, or for a shared head by those of the first."""
        task = next((task for task in self.sequence.tasks if task.name == head), self.sequence.tasks[0])
        if head not in self.network.heads.sizes or "train" not in task.splits:
            return
        biases = task.kind.first_biases(task.splits["train"], task.labels)
        if biases and (bias := getattr(self.network.heads.named(head), "bias", None)) is not None:
            own = zip(self.sequence.head_labels[head], bias.tolist(), strict=True)
            bias.data.copy_(bias.new_tensor([biases.get(label, drawn) for label, drawn in own]))

    def _learning_state(self) -> dict[str, Any]:
        """What a roll-back to the best weights restores."""
        position = {"format": CHECKPOINT_FORMAT, "task": self.index, "cursor": asdict(self.context.cursor)}
        return position | learning_state.capture(self.context, self.config.method)

    def serving_the_newest(self, begun: int) -> AbstractContextManager[object]:
        """The weights that score the last of the `begun` tasks."""
        return self.config.method.serving(self.module, self.sequence.tasks[begun - 1].name) if begun else nullcontext()

    def state_dict(self) -> dict[str, Any]:
        self.recorder.tick()
        config = self.config
        return self._learning_state() | {
            "phase": self.phase,
            "first_ranks": self._first_ranks,
            "heads": self.sequence.head_labels,
            "objectives": self._objectives,
            "adapter_per_task": config.method.adapter_per_task,
            "head_sums": self.head_fitter.state_dict() if self.network.heads.are_fitted else None,
            "calibration": self.calibrator.state_dict(),
            "guard": config.guard.state_dict(),
            "growth": config.growth.state_dict(),
            "frozen_growth": self.frozen_growth.state_dict(),
            "loan": self.loan and vars(self.loan),
            "callbacks": self.user_callbacks.state_dict(),
            "record": self.recorder.record.state_dict(),
            "event_bytes": self.recorder.events.size(),
            "best": self.best.state_dict() if self.phase == "training" else None,
            "rehearsed_rows": self._rehearsed_rows(),
            "reference_scores": {task.name: own for task in self.sequence.tasks if (own := task.reference_scores)},
            "before_task": self.before_task,
        }

    def _rehearsed_rows(self) -> dict[str, Any]:
        """The user's own files may be deleted once the run has finished. Any other benchmark can be read again."""
        if not self._buffer.size:
            return {}
        has_finished = self.index == len(self.sequence.tasks)
        of_every_task = has_finished and isinstance(self.config.benchmark, TaskFiles)
        return rehearsed_rows.capture(self.sequence, self._buffer.rows, of_every_task, may_drop=has_finished)

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self.index, self.phase, self._event_bytes = stored["task"], stored["phase"], stored["event_bytes"]
        self.recorder.record = Record.from_state_dict(stored["record"])
        self.before_task = stored.get("before_task")
        if stored["first_ranks"] != self._first_ranks:  # growth and merging change ranks, so loading would not notice
            raise InputError(
                f"The saved weights do not fit the model: their LoRA layers began with the ranks "
                f"{stored['first_ranks']}, not {self._first_ranks}. Use the model and adapter settings that they had."
            )
        if self._buffer.size:
            kept, pad_id = stored.get("rehearsed_rows", {}), self.network.text.pad_id
            rehearsed_rows.restore(self.sequence, kept, bool(stored["replay"]), pad_id)
        for task in self.sequence.tasks:
            task.restore_reference(stored.get("reference_scores", {}).get(task.name, {}))
        self.loan = Loan(**stored["loan"]) if stored.get("loan") else None
        if "frozen_growth" in stored:
            self.frozen_growth.load_state_dict(stored["frozen_growth"])
        begun = self.index if self.phase == "waiting" else self._next_stage().stop
        heads = {name: len(self.sequence.head_labels[name]) for name in self.sequence.heads(begun)}
        learning_state.restore_model(self.context, stored, heads)
        self.recorder.count_parameters()
        if self.phase != "waiting":
            self._set_stage(Cursor(**stored["cursor"]))
        learning_state.restore_learning(self.context, self.config.method, stored)
        self.user_callbacks.load_state_dict(stored.get("callbacks", {}))
        if stored.get("head_sums"):
            self.head_fitter.load_state_dict(stored["head_sums"])
        if "calibration" in stored:
            self.calibrator.load_state_dict(stored["calibration"])
        for key, callback in (("guard", self.config.guard), ("growth", self.config.growth), ("best", self.best)):
            if stored[key]:
                callback.load_state_dict(stored[key])
