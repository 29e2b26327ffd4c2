"""One class may be spelled in several ways, and a label may be no class at all."""

from pathlib import Path

import pandas
import pytest

from perdure import InputError
from perdure.benchmarks.files import TaskFiles
from perdure.data.reading.labels import natural
from perdure.tasks.sequence import plan_heads, separate_labels


def write(folder, train, test=None):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for split, labels in (("train", train * 3), ("test", test or train)):
        texts = [f"{folder} {split} {number}" for number in range(len(labels))]
        pandas.DataFrame({"text": texts, "label": labels}).to_csv(f"{folder}/{split}.csv", index=False)
    return folder


def named(task, split):
    return [task.labels[target] for target in task.splits()[split].targets]


SPELLINGS = [(["good", "bad"], ["Good", "BAD"]), (["1", "-1"], ["1.0", "-1.0"]), (["a b", "c"], ["A_b", "c"])]


@pytest.mark.parametrize(("first", "second"), SPELLINGS)
def test_tasks_and_splits_may_spell_a_class_in_their_own_way(first, second):
    write("tasks/t1", first, second)
    write("tasks/t2", second, first)
    tasks = separate_labels(TaskFiles(path="tasks").tasks(None), "domain", None)
    assert plan_heads(tasks, "domain") == {"shared": sorted(first, key=natural)}
    assert [named(task, "test") for task in tasks] == [first, first]
    with pytest.raises(InputError, match="one class or two"):
        separate_labels(TaskFiles(path="tasks").tasks(None), "class", None)
    older = separate_labels(TaskFiles(path="tasks", rules_version=2).tasks(None), "domain", None)
    assert set(plan_heads(older, "domain")["shared"]) == {*first, *second}


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["good", "bad", "Good"], "line 2: the labels 'good' and 'Good' may be one class or two"),
        (["0", "1", "1.0"], "ambiguous"),
        (["billing", "delivery", "billing,delivery"], "line 4: 'billing,delivery' is several labels"),
        (["a; b", "b; a", "c"], "several labels"),
        (["0", "1", "2", "0,2"], "several labels"),
        (["sun", "rain", "wind", "sun wind", "rain wind"], "several labels"),
        (["[1, 0, 0]", "[1, 1, 0]"], r"'\[1, 1, 0\]' is several"),
        (["[0. 1.]", "[1. 1.]"], "several labels"),
        (["['a']", "['b', 'c']"], "several labels"),
        (["[3]", "[7]", "[3, 7]"], "several labels"),
        (["cat", "dog", "-1"], "benchmark.unlabelled=-1"),
        (["0", "1", "2", "-1.0"], "benchmark.unlabelled=-1.0"),
        (["0", "1", "-100"], "benchmark.unlabelled=-100"),
    ],
)
def test_labels_that_may_be_no_classes_are_refused(labels, message):
    with pytest.raises(InputError, match=message):
        TaskFiles(path=write("data", labels)).tasks(None)
    assert len(TaskFiles(path="data", rules_version=2).tasks(None)[0].labels) == len(labels)


@pytest.mark.parametrize(
    "labels",
    [
        ["Paris", "Paris, Texas", "Dallas, Texas", "Seattle, Washington", "Washington, DC"],
        ["Arts, Crafts", "Sports", "Sci/Tech", "Acme, Inc."],
        ["fire", "truck", "fire truck"],
        ["[0, 10]", "[10, 20]", "[20, 30]"],
        ["[1, 0]", "[0, 1]"],
        ["1", "1,5", "5"],
        ["-1", "0", "1"],
        ["-2", "-1", "0", "1", "2"],
        ["A", "A+", "A-", "01", "1", "1.1", "1.10", "unknown"],
    ],
)
def test_classes_that_only_look_odd_are_kept(labels):
    assert named(TaskFiles(path=write("data", labels)).tasks(None)[0], "test") == labels


def test_an_alphabet_in_both_cases_keeps_its_classes_when_it_is_divided():
    letters = list("abcdefghijABCDEFGHIJ")
    tasks = TaskFiles(path=write("data", letters), n_tasks=2, scenario="class").tasks(None)
    assert [label for task in separate_labels(tasks, "class", None) for label in task.labels] == sorted(letters)


def test_test_rows_that_all_have_one_of_the_classes_are_taken_for_hidden():
    with pytest.raises(InputError, match="hidden: every row has '0', against 50% of the training rows"):
        TaskFiles(path=write("data", ["0", "1"], ["0.0"] * 12)).tasks(None)
    assert len(TaskFiles(path=write("rare", ["0"] * 9 + ["1"], ["0"] * 12)).tasks(None)[0].test) == 12
