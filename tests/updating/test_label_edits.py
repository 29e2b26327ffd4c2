"""`labels.rename` and `labels.retire`."""

# ruff: noqa: F811 (the fixtures are imported)

import json
from pathlib import Path

import pandas
import pytest
import torch
from sklearn.metrics import f1_score
from updating.test_update import first_month, month, update  # noqa: F401

import perdure
from made_up import customers
from perdure.heads.closed_form import LinearDiscriminant
from perdure.heads.sums import ClassSums
from perdure.settings.updating import LabelEdits, followed_by, taken_from
from support import checkpoint, perdure_says, result

EDITS = ["labels.rename={cat:pet,dog:pet}", "labels.retire=[rain]"]


def sums_of(features, labels, parts):
    sums = ClassSums.empty(features.shape[1], 2, True, torch.device("cpu"))
    sums.add(features, sums.rows_of(labels), parts)
    return sums


def test_merged_sums_are_those_of_rows_that_always_had_one_label():
    features, parts = torch.randn(40, 3, generator=torch.manual_seed(0)), (torch.arange(40) % 5 == 0).long()
    merged = sums_of(features, list("abcd") * 10, parts).regrouped({"a": "x", "c": "x", "d": "e"})
    expected = sums_of(features, list("xbxe") * 10, parts)
    assert merged.labels == expected.labels
    torch.testing.assert_close((merged.by_class, merged.outer), (expected.by_class, expected.outer))


def test_retiring_is_exact_if_the_classes_are_spread_alike():
    spread, means = torch.randn(2, 10, 3, generator=torch.manual_seed(0)).double()
    features, labels = (means[:3, None] + spread).flatten(0, 1), [label for label in "abc" for _ in range(10)]
    parts = (torch.arange(30) % 5 == 0).long()
    retired, expected = (
        sums_of(features, labels, parts).regrouped({"c": None}),
        sums_of(features[:20], labels[:20], parts[:20]),
    )
    torch.testing.assert_close((retired.by_class, retired.outer), (expected.by_class, expected.outer))
    torch.testing.assert_close(*(LinearDiscriminant(shrinkage=0.1).solve(sums) for sums in (retired, expected)))


def test_labels_are_read_as_they_are_typed():
    lines = [
        "labels.rename={007:7.0, card lost?:'a, b: c'}",
        "labels.rename=true:no",
        'labels.retire=[1e3,"x,y"]',
        "a=1",
    ]
    sections, others = taken_from(lines)
    assert sections["labels"] == {
        "rename": {"007": "7.0", "card lost?": "a, b: c", "true": "no"},
        "retire": ["1e3", "x,y"],
    }
    assert others == ["a=1"]
    for line in (
        "labels.rename={a}",
        "labels.rename=[a,b]",
        "labels.rename={a:b,a:c}",
        "gate.max_drop=x",
        "gate.path=",
    ):
        with pytest.raises(perdure.InputError):
            taken_from([line])
    with pytest.raises(perdure.InputError, match="could mean either"):
        LabelEdits({"a": "b", "b": "a"})


def test_old_names_follow_later_edits_until_they_are_used_again():
    assert followed_by({"a": "b", "c": "d", "e": None}, {"b": "f", "d": None}) == {
        "a": "f",
        "b": "f",
        "c": None,
        "d": None,
        "e": None,
    }
    assert followed_by({"a": "b", "e": None}, {"b": "a", "e": "e"}) == {"b": "a"}


def test_edits_last_through_later_months_whose_files_have_the_old_names(first_month, update, capsys, warnings):
    gate = pandas.read_csv(month("gate.csv", cat=10, dog=10, bird=10, rain=10))
    update(first_month, "2", *EDITS, "gate.path=gate.csv", "gate.max_drop=0.2")
    update("2", "3", month("rows.csv", dog=10, rain=10, snu=10), *EDITS, "labels.rename={snu:sun}")
    assert "retired labels, which are not learned: 'rain'" in warnings()
    for run, labels in (("2", {"pet", "bird"}), ("3", {"pet", "bird", "sun"})):
        model = perdure.load(run)
        assert sorted(model.labels()) == sorted(labels) and set(model.predict(gate.text)) <= labels
        assert not any('"rain"' in path.read_text() for path in Path(run).rglob("perdure.json"))
    scores = json.loads(perdure_says(capsys, "evaluate", "2", "gate.csv", "--json"))
    assert (
        scores["by_label"]["pet"]["rows"] == 20 and scores["retired_labels"] == {"rain": 10} and scores["score"] > 0.9
    )
    update("3", "4", month("rows.csv", rain=20), "labels.rename={rain:rain}")
    assert set(perdure.load("4").predict(gate.text[30:])) == {"rain"}


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("labels.retire=[brid]", "Did you mean 'bird'"),
        ("labels.retire=[cat,dog,bird]", "fewer than two"),
        ("labels.renamed={a:b}", "Did you mean 'labels.rename'"),
    ],
)
def test_an_edit_that_cannot_be_meant_is_refused(edit, cause, first_month, update):
    assert cause in update(first_month, "new", edit, status=2)


@pytest.mark.parametrize(
    "settings",
    [
        "head=linear method=der_pp replay.size=30 benchmark.scenario=class benchmark.n_tasks=2",
        "head=linear method=ewc_pp",
        "head=cosine method=lwf benchmark.scenario=class benchmark.n_tasks=2",
        "head=linear method=si benchmark.scenario=domain",
        "head=linear head.align=true method=finetune benchmark.scenario=class benchmark.n_tasks=2",
        "head=ncm method=frozen",
        "head=lda method=ewc_pp benchmark.scenario=class benchmark.n_tasks=2",
        "head=ranpac head.width=64 method=frozen benchmark.scenario=class benchmark.n_tasks=2",
    ],
)
def test_every_head_takes_edits_and_its_method_goes_on(settings, tiny_bert, update):
    data = month("rows.csv", cat=20, dog=20, bird=20, rain=20)
    quick = [f"model.name={tiny_bert}", "optimizer.lr=1e-2", "train.steps_per_task=8"]
    perdure.run(["benchmark=files", f"benchmark.path={data}", *quick, *settings.split(), "out=1"])
    update("1", "2", *EDITS)
    before, after = perdure.load("1"), perdure.load("2")
    texts = list(pandas.read_csv(data).text)
    inputs = before.tokenizer(texts, return_tensors="pt", padding=True)
    old, new = (dict(zip(model.labels(), model(**inputs).softmax(1).T, strict=True)) for model in (before, after))
    assert new.keys() == {"pet", "bird"}
    if before.network.heads.are_fitted:
        assert (new["pet"][:40] > 0.5).float().mean() > 0.8 and (new["bird"][40:60] > 0.5).float().mean() > 0.8
    else:
        torch.testing.assert_close(new["pet"], (old["cat"] + old["dog"]) / (old["cat"] + old["dog"] + old["bird"]))
    if "replay" in settings:
        assert 0 < len(checkpoint("2")["replay"]["rows"]) < len(checkpoint("1")["replay"]["rows"])
    new_label = {} if "domain" in settings else {"sun": 10}
    update("2", "3", month("rows.csv", 1, cat=10, bird=10, **new_label), "gate.max_drop=1")
    assert sorted(perdure.load("3").labels()) == ["bird", "pet", *new_label]


def test_a_table_with_several_labels_for_a_row_is_gated_edited_and_evaluated(update, capsys, warnings):
    rows = customers(360).drop(columns="churn").assign(small=lambda table: 1 - table.big)
    features = f"benchmark.feature_columns=[{','.join(rows.columns.drop(['big', 'south', 'small']))}]"
    for name, part in {"1": rows[:150], "2": rows[150:310], "gate": rows[300:].drop(columns="small")}.items():
        part.to_csv(f"{name}.csv", index=False)
    perdure.run(["benchmark=files", "benchmark.path=1.csv", "benchmark.label_column=[big,south]", features, "out=1"])
    changes = ["benchmark.label_column=[south,small]", "labels.rename={big:large}", "gate.path=gate.csv"]
    update("1", "2", "2.csv", *changes, "gate.max_drop=0.5")
    scores, verdict = json.loads(perdure_says(capsys, "evaluate", "2", "gate.csv", "--json")), result("2")["gate"]
    given = perdure.load("2").predict(rows[300:].to_dict("records"))
    expected = f1_score(
        rows[300:][["big", "south"]], [["large" in own, "south" in own] for own in given], average="micro"
    )
    assert scores["micro_f1"] == verdict["after"] == pytest.approx(expected) and expected > 0.5
    assert scores["by_label"].keys() == {"large", "south"} and "they are not scored: small" in warnings()
    assert "gate.csv, and are not trained on" in warnings()
