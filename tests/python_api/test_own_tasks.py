"""`tasks=`, `perdure.results` and `perdure.sweep`."""

import json
import runpy
import shutil
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import perdure
from own_objects import SHORT, groups, tensor_tasks
from perdure.benchmarks import stored_tasks
from perdure.benchmarks.objects import TaskObjects
from perdure.storage.folder import RunFolder
from perdure.storage.objects import store
from perdure.system.warning_log import collected
from support import Command, result

X, Y = torch.arange(36.0).reshape(12, 3) / 8, torch.arange(12) % 2


def read(train, test=None, **settings):
    splits = {"train": train, "test": train if test is None else test}
    folder = store(Path("stored").absolute(), lambda place: stored_tasks.write({"a": splits}, place))
    benchmark = TaskObjects(path=str(folder), **settings)
    return benchmark.read(*benchmark.task_names(None), None)


FORMS = {
    "torch": lambda: TensorDataset(X, Y),
    "pairs": lambda: list(zip(X.double().numpy(), Y.numpy(), strict=True)),
    "dicts": lambda: [{"features": x, "y": y[None].float()} for x, y in zip(X, Y, strict=True)],
    "datasets": lambda: datasets.Dataset.from_dict({"x": X.tolist(), "label": Y.tolist()}).with_format("torch"),
    "frame of lists": lambda: pandas.DataFrame({"x": X.tolist(), "label": Y}),
    "frame of numbers": lambda: pandas.DataFrame(X.numpy(), index=range(5, 17)).assign(target=Y.tolist()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(form):
    task = read(FORMS[form]())
    assert task.labels == ["0", "1"] and task.train.x.equal(X) and task.train.targets.equal(Y)


def test_columns_are_matched_by_name_and_classes_keep_their_names():
    frame = pandas.DataFrame({"a": X[:, 0], "b": X[:, 1], "label": Y})
    assert read(frame, frame[["label", "b", "a"]]).test.x.equal(X[:, :2])
    named = datasets.Dataset.from_dict({"x": X.tolist(), "label": [-1, *Y[1:].tolist()]})
    task = read(named.cast_column("label", datasets.ClassLabel(names=["no", "maybe"])))
    assert task.labels == ["maybe", "no"] and task.train.x.equal(X[1:]) and task.train.targets.equal(1 - Y[1:])


def test_images_keep_their_pixels():
    pixels = np.random.default_rng(0).integers(0, 256, (4, 5, 6, 3), dtype=np.uint8)
    Image.new("RGB", (6, 5)).save("blank.jpg")
    images = [Image.open("blank.jpg") for _ in pixels]
    for image, drawn in zip(images, pixels, strict=True):
        image.paste(Image.fromarray(drawn))
    task = read([(image, number % 2) for number, image in enumerate(images)])
    assert np.array_equal(task.train.pictures.array, pixels)


def test_a_random_transform_is_drawn_once_and_named():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return X[index] + torch.rand(3), Y[index]

    with collected() as warnings:
        assert read(Noisy(X)).train.x.equal(read(Noisy(X)).train.x)
    assert "drawn only once" in warnings[0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has no rows"),
        (DataLoader(TensorDataset(X, Y)), "Give its .dataset"),
        ((X, Y), r"list\(zip"),
        (TensorDataset(X, Y, Y), "neither a dict nor"),
        (TensorDataset(X, X), "several numbers"),
        (TensorDataset(X, X[:, 1]), "0.125 is not a class"),
        (TensorDataset(X / X, Y), "row 1: a number is missing"),
        ([([1.0], 0), ([1.0, 2.0], 1)], r"row 2: 'x' has the shape \[2\]"),
        ([{"input_ids": [1], "attention_mask": [1], "label": 0}], "several columns of tensors"),
        ([{"x": [1.0], "class": 0}], "no column 'label'"),
        ([{"sentence": "purr", "label": 0}], "no column 'text'"),
        ([{"age": 3, "town": "Ulm", "label": 0}], "'town' does not hold numbers"),
    ],
)
def test_bad_rows_are_named(rows, message):
    with pytest.raises(perdure.InputError, match=message):
        read(rows)


def test_texts_score_as_their_files_do(on_text, text_tasks):
    frames = {
        task.name: {file.stem: pandas.read_json(file, lines=True) for file in task.iterdir()}
        for task in sorted(text_tasks.iterdir())
    }
    from_files = perdure.run([*on_text, *SHORT])
    given = perdure.run([*on_text[2:4], *SHORT], tasks=frames)
    assert given["matrix"] == from_files["matrix"] and given["environment"] == from_files["environment"]
    assert not given["warnings"]


def test_runs_pool_by_their_data_and_its_order_and_can_be_moved():
    tasks = tensor_tasks()
    first = perdure.run([*SHORT, "out=runs/0"], tasks=tasks)
    perdure.run([*SHORT, "seed=1", "out=runs/deeper/1"], tasks=tensor_tasks())
    perdure.run([*SHORT, "seed=2", "out=runs/2"], tasks=dict(reversed(tasks.items())))
    assert groups("runs") == [["0", "1"], ["2"]]
    choices = RunFolder(Path("runs/0")).read_config()["choices"]
    assert [choices[key] for key in ("experiment", "model", "adapter", "growth")] == ["none", "mlp", "none", "none"]

    table = perdure.results("runs")
    assert list(table) == ["run", "seed", "benchmark.path", "split", "after", "task", "metric", "score"]
    cell = table.query("seed == 0 and split == 'test' and after == 'a' and task == 'z'")
    assert cell["score"].tolist() == [first["matrix"][1][0]] and len(table) == 3 * 2 * 3

    shutil.move("runs", "moved")
    more = perdure.load("moved/0").predict(tasks["a"]["test"].tensors[0], "a")
    assert np.mean(np.array(more, int) == tasks["a"]["test"].tensors[1].numpy()) == first["matrix"][1][1]


def test_one_data_set_is_divided_by_class():
    rows = TensorDataset(torch.randn(80, 3), torch.arange(80) % 4)
    found = perdure.run([*SHORT, "benchmark.n_tasks=2", "benchmark.scenario=class"], tasks={"all": {"train": rows}})
    assert len(found["seen"]) == 2 and "carved out" in found["warnings"][0]


def test_an_argument_and_an_override_cannot_both_choose():
    with pytest.raises(perdure.InputError, match="both choose"):
        perdure.run(["benchmark=digits"], tasks=tensor_tasks())
    with pytest.raises(perdure.InputError, match="no finished runs"):
        perdure.results(".")


SCRIPT = """
import torch, perdure
from own_objects import SHORT, tensor_tasks

print("The script runs.")

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 6)

    def forward(self, x):
        return torch.tanh(self.layer(x))

perdure.sweep([*SHORT, "method=finetune,si", "out=grid"], tasks=tensor_tasks(), model=Net())
"""


def test_a_script_without_a_guard_sweeps_its_own_module_which_a_later_process_loads():
    Path("script.py").write_text(SCRIPT)
    script = Command("--version", prepare=partial(runpy.run_path, "script.py", run_name="__main__")).expect(0)
    assert script.out.count("The script runs.") == 1
    table = perdure.results("grid")
    assert set(table["method"]) == {"finetune", "si"}
    x, y = tensor_tasks()["a"]["test"].tensors
    logits = perdure.load(table["run"][0], trust=True)(x, "a")
    assert (logits.argmax(1) == y).double().mean() == result(table["run"][0])["matrix"][1][1]


def test_the_notebook_runs_and_learns():
    cells = json.loads((Path(__file__).parents[2] / "examples/own_data.ipynb").read_text())["cells"]
    names = {"__name__": "__main__"}
    for cell in cells:
        assert not cell.get("outputs")
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert names["final"].min() > 0.8 and names["predicted"] == ["0", "1"]
