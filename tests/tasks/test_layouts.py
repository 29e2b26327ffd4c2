"""Splits in shards or saved by `datasets`, and tasks that are named after dates."""

from pathlib import Path

import datasets
import pandas
import pytest
from PIL import Image

from perdure import InputError
from perdure.benchmarks.files import TaskFiles
from perdure.benchmarks.task_order import in_time_order
from perdure.data.reading.labels import natural
from perdure.system.warning_log import collected
from perdure.tasks.new_rows import read_new_rows
from perdure.tasks.sequence import Task


def frame(start, stop):
    return pandas.DataFrame(
        {"text": [f"text {n}" for n in range(start, stop)], "label": ["a", "b"] * ((stop - start) // 2)}
    )


def write(names, folder="set"):
    """Twelve rows each, numbered through all the files."""
    for number, name in enumerate(names):
        path, rows = Path(folder, name), frame(12 * number, 12 * number + 12)
        path.parent.mkdir(parents=True, exist_ok=True)
        rows.to_parquet(path) if path.suffix == ".parquet" else rows.to_csv(path, index=False)
    return folder


def texts(task, *splits):
    return sorted(int(text[5:]) for split in splits for (text,) in task.splits()[split].keys())  # noqa: SIM118


SHARDS = ["train-00000-of-00002.parquet", "train-00001-of-00002.parquet", "test-00000-of-00001.parquet"]


@pytest.mark.parametrize(
    "names",
    [
        SHARDS,
        [f"data/{name}" for name in SHARDS],
        ["shop-train-0-of-2-ab12.csv", "shop-train-1-of-2-ff03.csv", "test.csv"],
        ["train/0000.parquet", "train/0001.parquet", "test/0000.parquet"],
    ],
)
def test_the_shards_of_a_split_are_joined(names):
    write(names, "tasks/shop")
    Path("tasks/shop/README.md").touch()
    for path, name in (("tasks/shop", "all"), ("tasks", "shop")):
        with collected() as said:
            (task,) = TaskFiles(path=path).tasks(None)
        assert (task.name, texts(task, "train", "validation"), said) == (name, list(range(24)), [])
        assert texts(task, "test") == list(range(24, 36))


def test_shards_without_splits_are_one_data_set_or_one_task():
    (task,) = TaskFiles(path=write(["rows-0-of-2.csv", "rows-1-of-2.csv"])).tasks(None)
    assert texts(task, "train", "validation", "test") == list(range(24))
    tasks = TaskFiles(path=write([f"{name}-{n}-of-2.csv" for name in "ab" for n in (1, 2)], "two")).tasks(None)
    assert [(task.name, sum(map(len, task.splits().values()))) for task in tasks] == [("a", 24), ("b", 24)]


def test_a_missing_shard_is_refused_and_a_fault_names_its_shard():
    with pytest.raises(InputError, match="one of 2 shards, and its folder has 1"):
        TaskFiles(path=write(SHARDS[1:])).tasks(None)
    write(["train.csv", "test-0-of-2.csv"], "faulty")
    Path("faulty/test-1-of-2.csv").write_text("text,label\nx,a\ny,c\n")
    with pytest.raises(InputError, match=r"test-1-of-2\.csv, line 3: the label 'c'"):
        TaskFiles(path="faulty").tasks(None)


def test_shards_of_images_keep_their_labels():
    for shard, name in enumerate(SHARDS):
        shades = range(4 * shard, 4 * shard + 4)
        columns = {"image": [Image.new("L", (2, 2), n) for n in shades], "label": [n % 2 for n in shades]}
        datasets.Dataset.from_dict(columns).to_parquet(f"set/{name}")
    rows = TaskFiles(path="set").whole(None).train
    assert [(rows.pictures.pixels(row)[0, 0], rows.targets[row]) for row in rows.indices] == [
        (n, n % 2) for n in range(8)
    ]


@pytest.mark.parametrize(("table", "place"), [("labels.csv", "images"), ("all.csv", "a/b"), ("train.csv", "train/b")])
def test_a_table_beside_the_images_that_it_names(table, place):
    Path("set", place).mkdir(parents=True)
    for shade in range(10):
        Image.new("L", (2, 2), shade).save(f"set/{place}/{shade}.png")
    Path("set", table).write_text("filename,label\n" + "".join(f"{place}/{n}.png,{n % 2}\n" for n in range(10)))
    with collected() as said:
        (task,) = TaskFiles(path="set").tasks(None)
    assert (task.train.kind, task.labels, len(task.test), len(said)) == ("images", ["0", "1"], 2, 1)
    new = read_new_rows(Path("set", table), Task("all", task.labels, task.kind, columns=task.columns))
    assert list(new) == [Path(f"set/{place}/{n}.png") for n in range(10)]


def test_what_save_to_disk_wrote():
    splits = {"train": frame(0, 24), "test": frame(24, 32)}
    saved = datasets.DatasetDict({split: datasets.Dataset.from_pandas(rows) for split, rows in splits.items()})
    saved.class_encode_column("label").save_to_disk("tasks/a", num_shards={"train": 2, "test": 1})
    datasets.Dataset.from_pandas(frame(40, 60)).save_to_disk("tasks/b")
    (whole,), (first, second) = (TaskFiles(path=path).tasks(None) for path in ("tasks/a", "tasks"))
    assert whole.labels == ["a", "b"] and texts(whole, "test") == texts(first, "test") == list(range(24, 32))
    assert texts(second, "train", "validation", "test") == list(range(40, 60))
    next(Path("tasks/a/train").glob("*.arrow")).unlink()
    with pytest.raises(InputError, match="not a whole saved data set"):
        TaskFiles(path="tasks/a").tasks(None)


@pytest.mark.parametrize(
    "names",
    [
        "Nov 2023|Dec 2023|Jan 2024|Feb 2024",
        "September 2023|Oct 2023|May 2024|undated",
        "11/2023|12/2023|01/2024",
        "11.2023|12.2023|01.2024",
        "13/01/2024|01/02/2024|02/03/2024",
        "01/13/2024|02/01/2024|01/02/2025",
        "31.12.23|01.01.24|15.01.24",
        "01/02/2024|01/03/2024",
        "2023-12-01|2024-01-02|2024-02-01",
        "2023-Dec|2024-Jan|2024-Feb",
        "sales_nov_2023|sales_dec_2023|sales_jan_2024",
        "Q3 2023|Q4 2023|Q1 2024",
        "Jan|Feb|Mar|Apr",
        "Monday|Tuesday|Friday",
        "-10|-2|0.25|0.5|3",
        "noise_0.05|noise_0.25|noise_0.5",
        "v1.9|v1.10|v2.0",
        "t1|t2|t31|t70|t100",
        "1-2|3-4|10-11",
        "amazon_2020|books_2018",
        "may|news|sun|tech",
    ],
)
def test_tasks_come_in_the_order_of_their_dates_or_values(names):
    assert in_time_order(sorted(names.split("|"), key=natural), refuse_ambiguous=True) == names.split("|")


@pytest.mark.parametrize("names", ["01/02/2024|02/01/2024", "Dec-23|Jan-24|Nov-23", "Dec|Feb|Jan|Nov"])
def test_dates_that_allow_two_orders_are_refused(names):
    with pytest.raises(InputError, match=r"ambiguous.*benchmark\.order"):
        in_time_order(names.split("|"), refuse_ambiguous=True)


def test_months_in_a_column_or_as_files_and_the_remedy_for_ambiguous_ones():
    months = ["Nov 2023", "Dec 2023", "Jan 2024"]
    assert [task.name for task in TaskFiles(path=write([f"{m}.csv" for m in months])).tasks(None)] == months

    def by_column(values, **settings):
        frame(0, 60).assign(when=[value for value in values for _ in range(60 // len(values))]).to_csv("all.csv")
        return [task.name for task in TaskFiles(path="all.csv", task_column="when", **settings).tasks(None)]

    assert by_column(months, n_tasks=2) == months[:2] and by_column(months, rules_version=2) == sorted(months)
    days = ["02/01/2024", "01/02/2024"]
    assert by_column(days, order=days) == days
    with pytest.raises(InputError, match="may be one task or two"):
        by_column(["North", "north"])
