import gzip
import json
import os
from pathlib import Path

import datasets
import pytest

from perdure import InputError
from perdure.benchmarks.clinc import Clinc
from perdure.benchmarks.clinc_domains import DOMAINS
from perdure.benchmarks.files import TaskFiles

ROWS = [("café €5", "NA"), ("b", "01"), ("c", "None"), ("d", "2024-01-01"), ("e", "1"), ("f", "NA")]
CLEAN = "".join(json.dumps({"text": text, "label": label}, ensure_ascii=False) + "\n" for text, label in ROWS)
TEST = b'{"text": "z", "label": "NA"}\n'


def write(train=None, test=TEST, name="train.jsonl", task="a", **settings):
    folder = Path("tasks") / task
    folder.mkdir(parents=True)
    (folder / name).write_bytes(CLEAN.encode() if train is None else train)
    if test is not None:
        (folder / "test.jsonl").write_bytes(test)
    return TaskFiles(path="tasks", **settings)


def read(benchmark):
    return benchmark.read(benchmark.task_names(None)[0], None)


def rows(task):
    return [(text, task.labels[i]) for (text,), i in zip(task.train.keys(), task.train.targets, strict=True)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace('"label"', '"Label "').replace('"NA"', '" NA "', 1).replace('"1"', "1").strip().encode(),
        gzip.compress(CLEAN.encode()),
    ],
    ids=["clean", "BOM", "UTF-16", "Windows-1252", "CRLF and blank lines", "untidy", "gzip"],
)
def test_files_as_people_save_them(content):
    assert rows(read(write(content))) == ROWS


def test_a_line_separator_inside_a_text_does_not_end_the_row():
    content = '{"text": "a\u2028b\x85c", "label": "NA"}\n{"text": "d", "label": true}\n'
    assert rows(read(write(content.encode()))) == [("a\u2028b\x85c", "NA"), ("d", "true")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train": CLEAN.encode() + b'\n{"text": "x", "lab'}, r"train.jsonl, line 8: not valid JSON"),
        ({"train": b'{"txet": "x", "label": 1}'}, r"line 1: there is no column 'text'. Did you mean 'txet'"),
        ({"train": b'{"text": "x", "label": null}'}, r"line 1: 'label' is empty"),
        ({"train": b'{"text": "x", "label": NaN}'}, r"line 1: 'label' is empty"),
        ({"train": b'{"text": "x", "label": [1, 2]}'}, r"line 1: 'label' holds a list"),
        ({"train": TEST + b'["x", 1]'}, r"line 2: each line must hold one JSON object"),
        ({"train": b"\n"}, r"train.jsonl has no rows"),
        ({"train": TEST * 2}, r"only the label 'NA'"),
        ({"train": gzip.compress(CLEAN.encode())[:-9]}, r"damaged gzip"),
        ({"train": TEST + b'{"text": "x", "text_pair": "y", "label": 1}'}, r"line 2: some rows have 'text_pair'"),
        ({"test": TEST + b'{"text": "x", "label": "Nome"}'}, r"test.jsonl, line 2: .*'Nome'.*Did you mean 'None'"),
        ({"test": None}, r"has no test\.\*"),
        ({"order": ["b"]}, r"'b', which is not a task"),
        ({"n_tasks": 2}, r"only 1 tasks"),
    ],
)
def test_what_is_wrong_is_named_with_its_place(files, message):
    with pytest.raises(InputError, match=message):
        write(**files).tasks(None)


def test_an_edited_file_is_not_served_from_the_cache():
    benchmark = write()
    (before,) = benchmark.tasks(None)
    Path("tasks/a/train.jsonl").write_bytes(CLEAN.replace('"b"', '"B"').encode())
    assert ("B", "01") in rows(read(benchmark))
    assert benchmark.tasks(None)[0].fingerprint != before.fingerprint


def test_tasks_come_in_natural_order_and_carving_spares_rare_classes():
    write(task="t10")
    tasks = write(task="t2", validation_fraction=0.2).tasks(None)
    assert [task.name for task in tasks] == ["t2", "t10"]
    assert {label for _, label in rows(tasks[0])} == set(tasks[0].labels)
    assert (len(tasks[0].train), len(tasks[0].validation)) == (5, 1)


def test_rows_in_both_train_and_test_are_counted(caplog):
    write(test=TEST + b'{"text": "f", "label": "NA"}').tasks(None)
    assert "1 of its 2 test rows are also training rows" in caplog.text


def test_clinc_from_a_stand_in_for_the_hub_is_divided_by_domain(monkeypatch):
    names = sorted(["oos", *(intent for intents in DOMAINS.values() for intent in intents.split())], reverse=True)
    features = datasets.Features({"text": datasets.Value("string"), "intent": datasets.ClassLabel(names=names)})
    hub = {
        split: datasets.Dataset.from_dict({"text": [f"{split} {n}" for n in names], "intent": range(151)}, features)
        for split in ("train", "validation", "test")
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, split: hub[split])
    tasks = Clinc().tasks(None)
    assert [len(task.labels) for task in tasks] == [15] * 10
    assert all(text == f"train {label}" for task in tasks for text, label in rows(task))


@pytest.mark.data
def test_the_real_clinc_files_match_the_table_of_domains():
    tasks = Clinc().tasks(Path(os.environ["PERDURE_DATA"]))
    assert {task.name: set(task.labels) for task in tasks} == {d: set(i.split()) for d, i in DOMAINS.items()}
    assert {(len(task.validation), len(task.test)) for task in tasks} == {(300, 450)}
