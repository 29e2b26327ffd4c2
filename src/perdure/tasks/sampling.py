"""Choosing rows: validation rows that are no test rows, and samples that keep the classes' proportions."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from perdure.data.rows import Rows
from perdure.tasks.task_data import TaskData
from perdure.warning_log import warn


def balanced_order(classes: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A shuffle of the rows in which any first or last part holds the `classes` in about their true proportions.

    One row of every class comes first, so that no class is carved or sampled out of the training rows.
    Targets that are not whole numbers are no classes, and are only shuffled.
    """
    order = random.permutation(len(classes))
    if classes.dtype.kind == "f":
        return order
    classes = classes[order]
    counts = np.bincount(classes)
    place_in_class = np.empty(len(order))
    place_in_class[np.argsort(classes, kind="stable")] = np.concatenate([np.arange(n) for n in counts])
    share = (place_in_class + random.random(len(counts))[classes]) / counts[classes]
    return order[np.argsort(np.where(place_in_class == 0, -1, share), kind="stable")]


def sampled(rows: Rows, limit: int | None, random: np.random.Generator) -> Rows:
    if limit is None or limit >= len(rows):
        return rows
    return rows.select(np.sort(balanced_order(rows.targets.numpy(), random)[:limit]))


def with_validation(task: TaskData, fraction: float, random: np.random.Generator, drop_test_rows: bool) -> TaskData:
    """The task with validation rows: its own, or else `fraction` of its training rows.

    With `drop_test_rows` none of them is a test row, so that tuning on them never reads the test data. Texts count
    as the same row if they differ only in case and white space. Any overlap between the splits gets a warning.
    """
    test = Counter(map(_plain, task.test.keys()))
    own = Counter(map(_plain, task.validation.keys())) if task.validation is not None else Counter()
    train_in_test = _warn_of_training_rows(task, test, own)
    wanted = min(max(1, round(len(task.train) * fraction)), len(task.train) - 1)
    if task.validation is None:
        return _carved(task, wanted, random, train_in_test, drop_test_rows)
    in_test = np.array([_plain(key) in test for key in task.validation.keys()])  # noqa: SIM118 (not a dict)
    usable = int((~in_test).sum())
    if drop_test_rows and usable < min(wanted, len(in_test) / 2) and not train_in_test.all():
        warn(
            f"Task '{task.name}': {in_test.sum():,} of its {len(in_test):,} validation rows are also test rows, so "
            f"that set is not used. {wanted:,} validation rows are carved from the training rows instead."
        )
        return _carved(_counted(task, len(in_test)), wanted, random, train_in_test, drop_test_rows)
    return _without_test_rows(task, task.validation, in_test, drop_test_rows)


def _carved(task: TaskData, count: int, random: np.random.Generator, in_test: np.ndarray, drop: bool) -> TaskData:
    order = balanced_order(task.train.targets.numpy(), random)
    if drop and in_test[order[-count:]].all():  # take the few rows that are not test rows, if there are any
        order = order[np.argsort(~in_test[order], kind="stable")]
    train, validation = np.sort(order[:-count]), np.sort(order[-count:])
    carved = replace(task, train=task.train.select(train), settings_used=task.settings_used | {"validation_fraction"})
    return _without_test_rows(carved, task.train.select(validation), in_test[validation], drop)


def _without_test_rows(task: TaskData, validation: Rows, in_test: np.ndarray, drop: bool) -> TaskData:
    if not in_test.any():
        return replace(task, validation=validation)
    found = f"Task '{task.name}': {in_test.sum():,} of its {len(in_test):,} validation rows are also test rows"
    if drop and not in_test.all():
        warn(f"{found}, and are left out of the validation set.")
        return replace(_counted(task, int(in_test.sum())), validation=validation.select(np.flatnonzero(~in_test)))
    cause = "It has no other rows to use" if drop else "benchmark.rules_version=1 keeps them"
    warn(f"{found}, so tuning on them reads the test data. {cause}.")
    return replace(task, validation=validation)


def _counted(task: TaskData, rows: int) -> TaskData:
    own = task.left_out.get(task.name, {})
    validation = own.get("validation", {}) | {"in_test": own.get("validation", {}).get("in_test", 0) + rows}
    return replace(task, left_out=task.left_out | {task.name: own | {"validation": validation}})


def _warn_of_training_rows(task: TaskData, test: Counter[Hashable], validation: Counter[Hashable]) -> np.ndarray:
    """Warn of test and validation rows that are training rows. Returns which training rows are test rows."""
    in_test, shared = np.zeros(len(task.train), bool), set()
    for row, key in enumerate(map(_plain, task.train.keys())):
        in_test[row] = key in test
        if key in test or key in validation:
            shared.add(key)
    for split, keys in (("test", test), ("validation", validation)):
        if count := sum(keys[key] for key in shared):
            warn(
                f"Task '{task.name}': {count:,} of its {keys.total():,} {split} rows are also training rows, which "
                f"inflates its {split} score."
            )
    return in_test


def _plain(key: Hashable) -> Hashable:
    return tuple(" ".join(text.casefold().split()) for text in key) if isinstance(key, tuple) else key
