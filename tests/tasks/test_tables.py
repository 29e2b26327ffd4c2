"""Tables of numbers, categories and missing values: reading their cells, their stored encoding, and their defaults."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch

import perdure
from made_up import customers
from perdure.configuration.loader import Loader
from perdure.configuration.quoting import quoted
from perdure.configuration.settings import new_run
from perdure.data.reading.columns import CELL_SEPARATOR
from perdure.data.table_encoding import TableEncoding
from perdure.data.table_rows import TableRows
from perdure.models.table_layer import TableLayer
from perdure.system.errors import InputError
from support import perdure_says, result

FEATURES = ["age", "income", "region", "plan", "member"]
CHURN = ["benchmark=files", "benchmark.label_column=churn"]
NAN = math.nan


def table(count, seed=0, **more):
    return customers(count, seed, **more).drop(columns=["big", "south"])


def rows_of(**columns):
    joined = [CELL_SEPARATOR.join(row) for row in zip(*columns.values(), strict=True)]
    return TableRows.of(torch.zeros(len(joined)), list(columns), joined, "a.csv", lambda row: f"line {row + 2}")


def settings_of(*overrides):
    return new_run(Loader().compose(quoted(overrides)))


def stored_columns(run):
    return {column["name"]: column for column in perdure.load(run).saved.shape.table["columns"]}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run whose files are gone, and its training rows."""
    folder, rows = tmp_path_factory.mktemp("table"), table(240)
    (folder / "data").mkdir()
    rows.to_csv(folder / "data/train.csv")
    table(30, 1).assign(income=1e7).to_parquet(folder / "data/validation.parquet")
    table(100, 2).iloc[:, ::-1].to_excel(folder / "data/test.xlsx", index=False)
    perdure.run([*CHURN, f"benchmark.path={folder / 'data'}", "head.width=128", f"out={folder / 'run'}"])
    shutil.rmtree(folder / "data")
    return folder / "run", rows


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1", "-2.5", "+3e2", ".5", "NA", "", "n/a", "?"], [1, -2.5, 300, 0.5, NAN, NAN, NAN, NAN]),
        (["1,234.5", "2,000", "$12", "(3.00)", "−4", "1,23,456"], [1234.5, 2000, 12, -3, -4, 123456]),
        (["1.234,5", "2.000", "0,125", "7 €", "1 000"], [1234.5, 2000, 0.125, 7, 1000]),
        (["12%", "0.5 %", "1'000"], [0.12, 0.005, 1000]),
        (["1.250", "20.125"], [1.25, 20.125]),
    ],
)
def test_numbers_as_people_write_them(cells, numbers):
    rows = rows_of(amount=cells)
    np.testing.assert_allclose(TableEncoding.fitted([rows]).encode(rows)[:, 0], numbers, rtol=1e-6)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["950", "1,200"], "line 3: 'amount' has '1,200', which is ambiguous: its separator"),
        (["950", "1.200"], "line 3: 'amount' has '1.200', which is ambiguous: its separator"),
        (["1.5", "2.5", "3,5"], "line 4: 'amount' has '3,5', but the decimal mark"),
        ([*map(str, range(30)), *["ask"] * 9], "line 32: 'amount' has 'ask', which is ambiguous in a column of num"),
        (["1", "2", "two", "1"], "line 4: 'amount' has 'two'"),
        (["1", "1e99"], "line 3: 'amount' has '1e99', which is too large"),
    ],
)
def test_a_doubtful_number_is_named(cells, message):
    with pytest.raises(InputError, match=message):
        TableEncoding.fitted([rows_of(amount=cells)])


def test_other_columns_or_the_training_rows_settle_what_a_separator_means():
    german = TableEncoding.fitted([rows_of(amount=["950", "1.200"], rate=["0,5", "2"])])
    assert german.columns[0].mean == 1075
    assert german.encode(rows_of(amount=["2.500"], rate=["1"])).tolist() == [[2500, 1]]
    assert german.encode(rows_of(amount=["2.500"], rate=["1.5"])).tolist() == [[2.5, 1.5]]


def test_categories_in_other_spellings_and_as_numbers():
    first = rows_of(
        region=["North", "North", "north", "", "NA", "Rare"],
        member=["True", "True", "False", "False", "False", "True"],
        zip=["1067", "1067", "80331", "80331", "1067", "1067"],
        doors=["2", "2", "4", "4", "5+", "5+"],
    )
    encoding = TableEncoding.fitted([first])
    assert [column.values for column in encoding.columns] == [
        *(["", "North"], ["False", "True"], ["1067", "80331"], ["2", "4", "5+"])
    ]
    new = rows_of(region=["NORTH", "n/a", "Rare"], member=["yes", "0", ""], zip=["01067", "80331.0", "1"], doors="243")
    assert encoding.encode(new).tolist() == [[1, 1, 0, 0], [0, 0, 1, 1], [-1, -1, -1, -1]]


def test_the_inputs_are_those_of_the_formulas_and_later_rows_only_fill_spare_ones():
    first = rows_of(size=["1.5", "3.5", "1.5", "3.5"], colour="rrgg", flat="7777")
    later = rows_of(size=["", "102.5"], colour="bb", flat="99")
    before = TableEncoding.of(json.loads(json.dumps(TableEncoding.fitted([first]).stored())))
    after = before.extended([later])

    def inputs(encoding, rows):
        return TableLayer(encoding.stored()["columns"])(torch.from_numpy(encoding.encode(rows))).numpy()

    def squashed(z):
        return z / math.sqrt(1 + z * z / 9)

    # size, flat; their gaps; g, r and four spare colours; the constant
    np.testing.assert_allclose(inputs(before, first)[0], [squashed(-1), 0, 0, 0, 0, 1, 0, 0, 0, 0, 1], rtol=1e-6)
    np.testing.assert_array_equal(inputs(before, later)[0], [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1])
    np.testing.assert_array_equal(inputs(after, first), inputs(before, first))
    np.testing.assert_allclose(inputs(after, later)[0], [0, squashed(1), 1, 0, 0, 0, 1, 0, 0, 0, 1], rtol=1e-6)
    assert inputs(after, later)[1, 0] == pytest.approx(squashed(100))


def test_customers_who_are_alike_by_chance_are_split_and_copies_are_not():
    few = rows_of(sex="mf" * 30, deck="abc" * 20)
    assert len(set(few.keys())) == 60
    values = [f"{number}.5" for number in range(60)] * 2
    assert len(set(rows_of(a=values, b=values, c=values).keys())) == 60


def test_a_path_is_enough_and_only_training_rows_give_the_scales(trained):
    run, rows = trained
    columns, found = stored_columns(run), result(run)
    assert list(columns) == FEATURES and found["metrics"]["average"] > 0.9 and found["steps"]["taken"] == 0
    assert columns["income"]["mean"] == pytest.approx(rows.income.mean())
    assert columns["income"]["factor"] == pytest.approx(1 / rows.income.std(ddof=0))
    assert columns["plan"]["values"] == list("1234") and columns["region"]["values"] == sorted(set(rows.region))
    assert "'CustomerID' (an identifier), 'country' (constant), 'since' (dates)" in " ".join(found["warnings"])


def test_predict_takes_the_columns_by_name(trained, capsys, warnings):
    run, new = trained[0], table(20, 3)
    model = perdure.load(run)
    expected = list(model.predictions(new))
    assert np.mean([row["prediction"] for row in expected] == new.churn) >= 0.85
    assert model.predict(new[FEATURES].to_numpy()) == [row["prediction"] for row in expected]
    new[FEATURES[::-1]].assign(note="call back").rename(columns=str.upper).to_csv("new.csv", sep=";", decimal=",")
    assert list(map(json.loads, perdure_says(capsys, "predict", run, "new.csv").splitlines())) == expected

    new.assign(region="Mars", age=None).to_csv("odd.csv")
    assert len(perdure_says(capsys, "predict", run, "odd.csv").splitlines()) == 20
    assert "values of 'region' that the model has no input" in str(warnings()) and "gaps in 'age'" in str(warnings())
    new.drop(columns="plan").to_csv("short.csv")
    assert "there is no column 'plan'" in perdure_says(capsys, "predict", run, "short.csv", status=2)
    new.assign(age=["old", *new.age[1:]]).to_csv("word.csv")
    assert "word.csv, line 2: 'age' has 'old'" in perdure_says(capsys, "predict", run, "word.csv", status=2)
    assert "--onnx" in perdure_says(capsys, "export", run, "--merged", "--out", "merged", status=2)


def test_an_update_keeps_the_scales_and_learns_a_new_category(trained, capsys):
    run, regions = trained[0], ("North", "West", "New York")
    table(300, 4, regions=regions).iloc[:, ::-1].to_csv("month2.csv", index=False)
    perdure_says(capsys, "update", run, "month2.csv", "--out", "second")
    before, after = stored_columns(run), stored_columns("second")
    assert after == before | {"region": before["region"] | {"values": [*before["region"]["values"], "West"]}}

    rows = pandas.concat([table(100, 5, regions=regions), table(100, 6)])
    rows[rows.region.isin(["West", "South"])].to_csv("scored.csv")
    scores = [json.loads(perdure_says(capsys, "evaluate", one, "scored.csv", "--json")) for one in (run, "second")]
    assert scores[1]["score"] > max(0.9, scores[0]["score"] + 0.1)


@pytest.mark.parametrize(
    ("given", "chosen", "hidden"),
    [
        ("benchmark=files", "none kda frozen", []),
        ("experiment=classes", "none kda frozen", []),
        ("benchmark=files head=lda", "none lda frozen", []),
        ("benchmark=files method=si", "none auto si", [256, 256]),
        ("experiment=classes model.hidden=[8] adapter.rank=2", "lora kda ewc_pp", [8]),
    ],
)
def test_the_defaults_follow_from_the_data_and_yield_to_the_user(given, chosen, hidden):
    table(40).rename(columns={"churn": "target"}).to_csv("rows.csv")
    settings = settings_of(*given.split(), "benchmark.path=rows.csv")
    assert [settings["choices"][group] for group in ("model", "adapter", "head", "method")] == ["mlp", *chosen.split()]
    assert settings["model"]["hidden"] == hidden
    assert (settings["benchmark"]["feature_columns"], settings["benchmark"]["label_column"]) == (FEATURES, "target")


def test_each_file_may_count_its_own_rows_and_a_later_one_may_vary_a_constant():
    Path("months").mkdir()
    for month, country in enumerate(["DE", "DE", "FR"]):
        table(30, month).assign(entry=range(30), country=country).to_csv(f"months/{month}.csv", index=False)
    assert settings_of(*CHURN, "benchmark.path=months")["benchmark"]["feature_columns"] == [*FEATURES, "country"]


def test_plan_shows_the_choice_and_named_columns_are_taken_as_they_are(capsys):
    table(40).rename(columns={"age": "age (years)"}).to_csv("rows.csv")
    named = "benchmark.feature_columns=[age (years), country]"
    shown = perdure_says(capsys, "plan", *CHURN, "benchmark.path=rows.csv", named, "head.width=8")
    assert "model=mlp adapter=none head=kda method=frozen" in shown
    assert "age (years)  numbers with mean" in shown and "1 categories: DE" in shown and "income" not in shown


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({}, ["benchmark.label_column=chrun"], "has no column 'chrun'. Name the one to predict"),
        ({"note": [f"called on day {n}" for n in range(40)]}, [], r"'note' holds text.*feature_columns=\[age,income,"),
        ({}, ["benchmark.feature_columns=[age,churn]"], "has 'churn', which is to be predicted"),
        ({}, ["benchmark.feature_columns=[age,regoin]"], "there is no column 'regoin'. Did you mean 'region'"),
        ({}, ["model=hf"], "is a table of numbers and categories, so set model=mlp"),
    ],
)
def test_what_cannot_be_decided_is_refused_before_training(changes, overrides, message):
    table(40).assign(**changes).to_csv("rows.csv")
    with pytest.raises(InputError, match=message):
        perdure.run([*CHURN, "benchmark.path=rows.csv", "out=run", *overrides])
    assert not Path("run").exists()


def test_a_data_frame_with_categories_trains_a_network():
    overrides = [f"benchmark.feature_columns=[{','.join(FEATURES)}]", "benchmark.label_column=churn"]
    overrides += ["model.hidden=[32]", "train.steps_per_task=60", "optimizer.lr=3e-2"]
    found = perdure.run(overrides, tasks={"a": {"train": table(200), "test": table(60, 1)}})
    assert found["metrics"]["average"] > 0.85
