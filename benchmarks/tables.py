"""The defaults on tables, against scikit-learn's scaled logistic regression on the same splits.

    python benchmarks/tables.py [--seeds N] [TABLE.csv …] [KEY=VALUE …]

Without a table it takes scikit-learn's wine and breast cancer tables. A table's last column is its label. For each
seed, a stratified quarter of the rows is the test set, and both learners are given all the others.
"""

import argparse
import contextlib
import io
import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas
from sklearn import datasets
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import perdure


def logistic_regression(train: pandas.DataFrame, test: pandas.DataFrame) -> float:
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    )
    model = make_pipeline(columns, LogisticRegression(max_iter=1000)).fit(train.iloc[:, :-1], train.iloc[:, -1])
    return model.score(test.iloc[:, :-1], test.iloc[:, -1])


def defaults(train: pandas.DataFrame, test: pandas.DataFrame, overrides: list[str]) -> float:
    with tempfile.TemporaryDirectory() as place, contextlib.redirect_stderr(io.StringIO()):
        (data := Path(place, "data")).mkdir()
        train.to_csv(data / "train.csv", index=False)
        test.to_csv(data / "test.csv", index=False)
        table = ["benchmark=files", f"benchmark.path={data}", f"benchmark.label_column={train.columns[-1]}"]
        return perdure.run([*table, *overrides, f"out={place}/run"])["metrics"]["average"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="TABLE.csv | KEY=VALUE")
    parser.add_argument("--seeds", type=int, default=5)
    flags = parser.parse_intermixed_args()
    overrides = [word for word in flags.words if "=" in word]
    tables = {Path(word).name: pandas.read_csv(word) for word in flags.words if "=" not in word} or {
        "wine": datasets.load_wine(as_frame=True).frame,
        "breast cancer": datasets.load_breast_cancer(as_frame=True).frame,
    }
    logging.getLogger("perdure").setLevel(logging.ERROR)
    for name, table in tables.items():
        ours, theirs = [], []
        for seed in range(flags.seeds):
            train, test = train_test_split(table, test_size=0.25, stratify=table.iloc[:, -1], random_state=seed)
            ours.append(100 * defaults(train, test, [*overrides, f"seed={seed}"]))
            theirs.append(100 * logistic_regression(train, test))
        cells = (f"**{np.mean(own):.1f}** ({', '.join(f'{score:.1f}' for score in own)})" for own in (ours, theirs))
        print(f"| {name} | {len(table):,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
