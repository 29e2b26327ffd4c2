"""Columns of numbers are standardised, in the same way wherever the model is used."""

import json

import numpy as np
import pandas
import pytest
import safetensors.torch
import torch
from sklearn.datasets import load_digits, load_wine
from sklearn.preprocessing import StandardScaler

import perdure
from perdure.data.rows import TensorRows
from perdure.data.standardisation import standardisation_for
from perdure.models.mlp import MLP
from perdure.models.module import OwnModule
from support import perdure_says


def found(*tables, model=None):
    rows = [TensorRows(torch.zeros(len(x)), torch.tensor(np.asarray(x), dtype=torch.float32)) for x in tables]
    return standardisation_for(model or MLP(), rows)


def test_the_first_task_decides_except_for_columns_that_are_constant_in_it():
    wine = load_wine().data
    scaler = StandardScaler().fit(wine[:100])
    own = found(wine[:100], wine[100:] * 50)
    assert own["mean"] == pytest.approx(scaler.mean_) and own["factor"] == pytest.approx(1 / scaler.scale_)
    first, second = [[2024, 0, 7]] * 2, [[2025, 4e4, 7], [2025, -4e4, 7]]
    assert found(first, second) == {"mean": [2024, 0, 7], "factor": [1, pytest.approx(1 / 4e4), 0]}


def test_pixels_a_given_scale_and_the_inputs_of_an_own_module_keep_their_values(warnings):
    digits, wine = load_digits(), load_wine().data
    assert [found(x) for x in (digits.data, digits.data / 16, digits.images / 8 - 1)] == [None] * 3
    assert found(wine, model=MLP(input_std=1.0)) is None and not warnings()
    assert found(wine, model=OwnModule(name="own")) is None and "column 13 has a mean of 746" in warnings()


def test_wine_is_learned_and_predict_evaluate_and_export_agree(capsys):
    wine = load_wine(as_frame=True).frame.assign(year=2024).sample(frac=1, random_state=0)
    splits = {"train": wine[:120], "test": wine[120:]}
    run = perdure.run(["train.epochs=10", "method=finetune", "out=run"], tasks={"wine": splits})
    assert run["matrix"][0][0] > 0.9
    assert json.loads(perdure_says(capsys, "evaluate", "run", "--json"))["scores"] == run["matrix"][0]
    x = torch.tensor(splits["test"].drop(columns="target").to_numpy(), dtype=torch.float32)
    model = perdure.load("run")
    assert (pandas.to_numeric(model.predict(x)) == splits["test"]["target"]).mean() == run["matrix"][0][0]

    perdure_says(capsys, "export", "run", "--merged", "--out", "merged")
    layers, head = (safetensors.torch.load_file(f"merged/{name}.safetensors") for name in ("model", "heads"))
    hidden = x
    for number in range(2):
        hidden = (hidden @ layers[f"layers.{number}.weight"].T + layers[f"layers.{number}.bias"]).relu()
    torch.testing.assert_close(hidden @ head["0.weight"].T + head["0.bias"], model(x), atol=1e-3, rtol=0)
