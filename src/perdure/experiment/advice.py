"""Settings that cannot work together, and warnings about those that run but will not do what was meant."""

import logging

from lightning.pytorch import Trainer

from perdure.errors import InputError
from perdure.experiment.config import RunConfig
from perdure.models.network import Network
from perdure.training.module import TaskModule
from perdure.training.protocol import Learner, LearnerCallback

log = logging.getLogger(__name__)

# A penalty is zero at its anchor, and a warm-up may not leave that in its first step.
_FEWEST_STEPS, _ENOUGH_STEPS = 3, 20


def check(config: RunConfig, network: Network, tasks: int) -> None:
    name = config.choices.get("method", type(config.method).__name__)
    config.method.check_tasks(tasks)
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
        log.warning(
            "method=%s is known to fail with benchmark.scenario=class and train_logits=seen, as every regulariser "
            "does: add replay.size, or set benchmark.train_logits=current.",
            name,
        )


class PenaltyWatch(LearnerCallback):
    """Warns of a penalty that stays at zero on a later task: the run is then fine-tuning under another name."""

    def __init__(self) -> None:
        self._zeros: int | None = 0  # None once there is no more to watch for

    def on_step_end(self, trainer: Trainer, learner: Learner) -> None:
        assert isinstance(learner, TaskModule)
        if self._zeros is None or learner.step.skipped or not learner.stage.earlier:
            return
        self._zeros = self._zeros + 1 if learner.step.mean_terms.get("penalty") == 0 else None
        if self._zeros and self._zeros >= (_FEWEST_STEPS if learner.cursor.step == learner.budget else _ENOUGH_STEPS):
            self._zeros = None
            log.warning(
                "The penalty is identically zero on '%s', so it protects no earlier task. Check method.strength.",
                learner.task_name,
            )
