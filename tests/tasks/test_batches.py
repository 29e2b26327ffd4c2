import numpy as np
import pytest
import torch

from perdure.benchmarks.digits import PermutedDigits
from perdure.data.rows import NumberRows
from perdure.data.texts import Ragged, TokenRows
from perdure.streams.epochs import Epochs
from perdure.streams.source import TaskRows
from perdure.tasks.batches import StepPart
from perdure.tasks.kinds.base import Classification
from perdure.tasks.pool import Pool
from perdure.tasks.sequence import Task, TaskSequence, TaskView


def token_rows(lengths):
    starts = np.concatenate([[0], np.cumsum(lengths)])
    return TokenRows(torch.arange(len(lengths)), {"input_ids": Ragged(np.arange(starts[-1]), starts)}, 99, 0)


def epochs(lengths, step_size, seed, by_length=True, equal_steps=True):
    source = Epochs()
    source.begin_task(TaskRows(len(lengths), len(lengths), step_size, seed, lengths, by_length, equal_steps))
    return source


def view(rows):
    return TaskView(Task("t", [], Classification(), {"train": rows, "test": rows}))


@pytest.mark.parametrize("seed", range(5))
def test_each_epoch_uses_every_row_once_in_a_new_order_with_little_padding(seed):
    lengths = np.random.default_rng(seed).integers(1, 100, size=1003)
    plan = epochs(lengths, 8, seed)
    first, second = ([plan.rows(126 * epoch + i) for i in range(126)] for epoch in range(2))
    assert plan.steps_per_epoch(1003, 8) == 126
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(1003))
    assert not np.array_equal(first[0], second[0])
    assert np.array_equal(epochs(lengths, 8, seed).rows(131), second[5]), "no hidden state"
    assert sum(lengths[step].max() * len(step) for step in first) < 1.05 * lengths.sum()


@pytest.mark.parametrize("by_length", [False, True])
@pytest.mark.parametrize(
    ("count", "equal", "as_pytorch"), [(35, [11, 12, 12], [3, 16, 16]), (32, [16, 16], [16, 16]), (3, [3], [3])]
)
def test_no_step_is_left_with_a_few_rows(count, equal, as_pytorch, by_length):
    for equal_steps, sizes in [(True, equal), (False, as_pytorch)]:
        plan = epochs(np.arange(1, count + 1), 16, 0, by_length, equal_steps)
        steps = [plan.rows(step) for step in range(plan.steps_per_epoch(count, 16))]
        assert sorted(map(len, steps)) == sizes
        assert plan.largest_step() == sizes[-1]
        assert sorted(np.concatenate(steps)) == list(range(count))


def test_rows_are_padded_on_the_right_and_masked():
    inputs = token_rows([2, 3, 1]).inputs(np.array([2, 0]))
    assert inputs["input_ids"].tolist() == [[5, 99], [0, 1]]
    assert inputs["attention_mask"].tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize("count", [1, 5, 6, 13])
def test_the_parts_of_a_step_average_to_its_mean(count):
    rows, indices = view(token_rows([1] * 20)), np.arange(3, 3 + count)
    parts = [StepPart.of(Pool([rows]), indices, part, 6).batch(Pool([rows])) for part in range(6)]
    assert sorted(batch.part for batch in parts) == list(range(6))
    assert sum(batch.examples for batch in parts) == count
    assert np.mean([b.weight * b.targets.double().mean() for b in parts]) == pytest.approx(indices.mean())


def test_the_heads_of_each_scenario():
    rows = NumberRows(torch.tensor([0, 1]), torch.zeros(2, 1))
    labels = {"one": ["a", "b"], "two": ["c", "d"]}
    tasks = [Task(name, names, Classification(), {"test": rows}) for name, names in labels.items()]

    def seen(view):
        return view and (view.heads, view.batch("test", np.arange(2)).targets.tolist())

    by_task, by_class = (TaskSequence(tasks, labels, scenario, "seen") for scenario in ("task", "class"))
    assert seen(by_task.scoring_view(1, begun=1)) is seen(by_class.scoring_view(1, begun=1)) is None
    assert seen(by_task.scoring_view(1, begun=2)) == (("two",), [0, 1])
    assert seen(by_class.scoring_view(0, begun=2)) == (("one", "two"), [0, 1])
    assert seen(by_class.scoring_view(1, begun=2)) == seen(by_class.training_view(1, 2)) == (("one", "two"), [2, 3])
    assert seen(TaskSequence(tasks, labels, "class", "current").training_view(1, 2)) == (("two",), [0, 1])
    by_domain = TaskSequence(tasks, {"shared": list("abcd")}, "domain", "seen")
    assert seen(by_domain.scoring_view(1, begun=0)) == (("shared",), [2, 3])


def images(rows):
    """Each image as its sorted pixels, which no permutation changes."""
    return sorted(map(tuple, rows.x.sort().values.tolist()))


def test_digits_hold_out_the_same_images_in_every_task_and_the_same_test_set_for_every_seed():
    benchmark = PermutedDigits(seed=1)
    tasks, plain, other = benchmark.tasks(None), benchmark.pretraining(), PermutedDigits(seed=2).tasks(None)[0]
    assert [len(rows) for rows in (plain.train, plain.validation, plain.test)] == [1170, 130, 497]
    assert len({*images(plain.train), *images(plain.validation), *images(plain.test)}) == 1797
    assert all(images(task.validation) == images(plain.validation) for task in tasks)
    assert len({task.test.x.numpy().tobytes() for task in [*tasks, plain]}) == 6
    assert images(other.test) == images(plain.test)
    assert images(other.validation) != images(plain.validation)
    assert other.fingerprint == tasks[0].fingerprint


def test_sampling_keeps_the_classes_in_proportion():
    (task,) = PermutedDigits(n_tasks=1, max_train_rows=50, max_test_rows=10).tasks(None)
    assert len(task.train) == 50
    assert set(task.train.targets.bincount().tolist()) <= {4, 5, 6}
    assert task.test.targets.bincount().tolist() == task.validation.targets.bincount().tolist() == [1] * 10
