"""Which classes of one data set make up each task: their order, and a first task followed by increments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from perdure.data.rows import fingerprint
from perdure.system.errors import InputError, suggest
from perdure.system.seeding import numpy_stream
from perdure.system.warning_log import warn
from perdure.tasks.carving import KnownInputs, carve, input_ids
from perdure.tasks.task_data import TaskData

AUTO_INCREMENTS = 5


def check_settings(first: int | None, each: Any, order: Any) -> None:
    if first is not None and first < 0:
        raise InputError(f"benchmark.first_task_classes={first} must be at least 0.")
    if each not in (None, "auto") and not (type(each) is int and each > 0):
        raise InputError(f"benchmark.classes_per_task={each} must be a whole number above 0, or auto.")
    if not (order is None or (isinstance(order, list) and order) or (type(order) is int and 0 <= order < 2**32)):
        raise InputError(f"benchmark.class_order={order} must be a list of classes, or a seed such as 1993.")


def ordered(labels: Sequence[str], order: int | Sequence[Any]) -> np.ndarray:
    """The positions in `labels` of the classes as they come.

    A number gives what `np.random.seed(number); np.random.permutation(classes)` does, as in iCaRL and PyCIL. A list
    holds names; or positions, as papers print their orders, if none of its numbers is a name.
    """
    if isinstance(order, int):
        return np.random.RandomState(order).permutation(len(labels))
    position = {label: at for at, label in enumerate(labels)}
    if all(type(entry) is int and str(entry) not in position for entry in order):
        position = {str(at): at for at in range(len(labels))}
    found: dict[int, None] = {}
    for name in map(str, order):
        if name not in position:
            raise InputError(f"benchmark.class_order has '{name}', which is not a class. {suggest(name, position)}")
        if position[name] in found:
            raise InputError(f"benchmark.class_order has '{name}' twice. Name each class once.")
        found[position[name]] = None
    if len(found) < len(labels):
        warn(f"benchmark.class_order names {len(found)} of the {len(labels)} classes. The others are left out.")
    return np.array(list(found))


def grouped(order: np.ndarray, first: int | None, each: int | str | None, n_tasks: int | None) -> list[np.ndarray]:
    """The classes of each task. With a number for `each`, a last task takes what is left, and `n_tasks` has no say."""
    if first and first >= len(order):
        raise InputError(f"benchmark.first_task_classes={first} leaves none of the {len(order)} classes to add.")
    base, rest = ([order[:first]], order[first:]) if first else ([], order)
    if isinstance(each, int):
        if each > len(rest):
            raise InputError(f"benchmark.classes_per_task={each}, but there are only {len(rest)} classes to add.")
        return [*base, *np.split(rest, range(each, len(rest), each))]
    if n_tasks is None and each is None:
        if first:
            raise InputError("benchmark.first_task_classes needs benchmark.classes_per_task, for the tasks after it.")
        return [order]
    increments = n_tasks - len(base) if n_tasks else max(1, min(AUTO_INCREMENTS, len(rest) // 2))
    if increments > len(rest):
        raise InputError(f"{len(order)} classes cannot be split into benchmark.n_tasks={n_tasks} tasks of two or more.")
    return [*base, *(np.array_split(rest, increments) if increments else ())]


def with_validation_by_class(task: TaskData, fraction: float, seed: int, known: KnownInputs) -> TaskData:
    """`fraction` of each class's rows, and at least one, chosen so that it is no matter which task the class is in."""
    targets, numbers = task.train.targets.numpy(), task.train.indices
    first_choices, others = [], []
    for target in np.unique(targets):
        rows = np.flatnonzero(targets == target)
        count = min(max(1, round(len(rows) * fraction)), len(rows) - 1)
        shuffled = numpy_stream(seed, "validation", int(numbers[rows[0]])).permutation(rows).tolist()
        first_choices += shuffled[:count]
        others += shuffled[count:]
    if not first_choices:
        return task
    order = np.array(first_choices + others)[::-1]
    if not (held := carve(task, "validation", order, len(first_choices), input_ids(task.train), known)).any():
        return task
    return replace(
        task,
        train=task.train.select(np.flatnonzero(~held)),
        validation=task.train.select(np.flatnonzero(held)),
        fingerprint=task.fingerprint or fingerprint(task.labels, task.train, None, task.test),
        settings_used=task.settings_used | {"validation_fraction"},
    )
