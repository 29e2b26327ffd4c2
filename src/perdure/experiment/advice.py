"""Settings that cannot work together, and warnings about those that run but will not do what was meant."""

from collections.abc import Sequence

from lightning.pytorch import Callback, Trainer

from perdure.errors import InputError
from perdure.experiment.config import RunConfig
from perdure.models.network import Network
from perdure.tasks.data import TaskData
from perdure.training.module import TaskModule
from perdure.training.protocol import Learner, LearnerCallback
from perdure.warning_log import warn

# A penalty is zero at its anchor, and a warm-up may not leave that in its first step.
_FEWEST_STEPS, _ENOUGH_STEPS = 3, 20
# A run validates, scores and saves without Lightning.
_NEVER_CALLED = [
    *(hook for hook in vars(Callback) if hook.startswith(("on_validation", "on_test", "on_predict", "on_sanity"))),
    *("on_save_checkpoint", "on_load_checkpoint"),
]


def check(config: RunConfig, network: Network, data: Sequence[TaskData]) -> None:
    name, tasks = config.choices.get("method", type(config.method).__name__), len(data)
    config.method.check_tasks(tasks)
    for hook in _NEVER_CALLED:
        if getattr(type(config.method), hook) is not getattr(Callback, hook):
            warn(f"method={name} has {hook}, which a run never calls. Use on_step_end, on_task_end or state_dict.")
    if config.method.keeps_architecture and config.growth.reshapes:
        raise InputError(f"method={name} cannot work with growth={config.growth.kind}. Use growth=none.")
    if config.train.open_ended:
        if len(config.method.stage(0, tasks)) < tasks:
            raise InputError(f"train.open_ended=true trains one task, and there are {tasks}. Set benchmark.n_tasks=1.")
        if config.schedule.needs_length():
            raise InputError(
                "train.open_ended=true has no length for a schedule to run over. Use schedule=cyclic_cosine, "
                "constant or exponential, with any warm-up in steps."
            )
    if config.benchmark.scenario == "class" and tasks > 1:
        _check_class_scenario(config, network, name)


def _check_class_scenario(config: RunConfig, network: Network, name: str) -> None:
    benchmark = config.benchmark
    if config.method.adapter_per_task:
        raise InputError(
            f"method={name} cannot work with benchmark.scenario=class: it must be told each row's task, which that "
            "scenario withholds. Use benchmark.scenario=task."
        )
    if (
        config.method.regulariser
        and benchmark.train_logits == "seen"
        and not (config.replay.size or network.generative)
    ):
        warn(
            "method=%s is known to fail with benchmark.scenario=class and train_logits=seen, as every regulariser "
            "does: add replay.size, or set benchmark.train_logits=current.",
            name,
        )
    if benchmark.train_logits == "current" and not network.generative and _suppresses_new_classes(config):
        warn(
            f"method={name} holds the new classes down on what it keeps of earlier tasks, and with "
            "benchmark.train_logits=current nothing trains them against the old ones. The newest task will score "
            "near zero. Set benchmark.train_logits=seen."
        )


def _suppresses_new_classes(config: RunConfig) -> bool:
    """Whether a term of the loss has a softmax over all classes so far, in which only old ones are ever right."""
    rehearsal = config.method.rehearsal(config.replay)
    only_old_rows = rehearsal.settings.size and rehearsal.weight and rehearsal.fills_itself
    return bool(only_old_rows) or getattr(config.method, "softmax", None) == "seen"


class PenaltyWatch(LearnerCallback):
    """Warns of a penalty that stays at zero on a later task: the run is then fine-tuning under another name."""

    def __init__(self) -> None:
        self._zeros: int | None = 0  # None once there is no more to watch for

    def on_step_end(self, trainer: Trainer, learner: Learner) -> None:
        assert isinstance(learner, TaskModule)
        if self._zeros is None or learner.step.skipped or not learner.stage.tasks.start:
            return
        self._zeros = self._zeros + 1 if learner.step.mean_terms.get("penalty") == 0 else None
        if self._zeros and self._zeros >= (_FEWEST_STEPS if learner.cursor.step == learner.budget else _ENOUGH_STEPS):
            self._zeros = None
            warn(
                "The penalty is identically zero on '%s', so it protects no earlier task. Check method.strength.",
                learner.task_name,
            )
