"""`perdure predict` at the end of a pipe."""

import gzip
import io
import json
import os
import threading
from pathlib import Path

import pandas
import pytest

import perdure
from perdure import InputError
from perdure.data.reading.piped import PipedFile
from perdure.tasks.kinds.base import Classification
from perdure.tasks.new_rows import by_role, read_new_rows
from perdure.tasks.sequence import Task
from support import perdure_says

TEXTS = ["purr, café", '[urgent] the "bark"', "{today}"]
TABLE = pandas.DataFrame({"id": [1, 2, 3], "Text": TEXTS})


def read(content, columns=None, names=None):
    task = Task("one", [], Classification(), columns=columns or {"text": "text"})
    rows = read_new_rows(PipedFile.holding(content if isinstance(content, bytes) else content.encode()), task, names)
    return list(rows) if columns else [by_role(row, task, "")["text"] for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(TEXTS),
        "\r\n\r\n".join(TEXTS).encode("utf-16"),
        "".join(json.dumps(text) + "\n" for text in TEXTS),
        json.dumps(TEXTS, indent=1),
        TABLE.to_csv(index=False).encode("utf-8-sig"),
        TABLE.to_csv(sep="\t"),
        TABLE[["Text"]].to_csv(index=False, quoting=1),
        gzip.compress(TABLE.to_csv(sep=";").encode(), mtime=0),
        TABLE.to_json(orient="records", lines=True),
        TABLE.to_json(orient="records", indent=2),
        TABLE.to_parquet(),
    ],
    ids=range(11),
)
def test_the_format_is_found_from_the_content(content):
    assert read(content) == TEXTS


@pytest.mark.parametrize("lines", [["text, please"], ["hello, you", "well, no"], ["[1] a", "b"], ["12"], ['"a" b']])
def test_sentences_are_not_taken_for_a_table(lines):
    assert read("\n".join(lines)) == lines


def test_a_table_is_not_taken_for_sentences():
    with pytest.raises(InputError, match="standard input, line 1: there is no column 'text'"):
        read("id,message\n1,purr\n")
    with pytest.raises(InputError, match="standard input, line 2: not valid JSON"):
        read('{"text": "purr"}\n{"text": bark}\n')
    assert read("cat\tpurr\ndog\tbark\n", names=["label", "text"]) == ["purr", "bark"]


def test_images_come_as_bytes_or_as_paths(image_tasks):
    file, columns = next(image_tasks.rglob("*.png")), {"image": "image"}
    assert read(f"{file}\n{file}\n", columns) == [file, file]
    assert read("image\nhere.png\n", columns) == [Path("here.png")]
    assert read(file.read_bytes(), columns)[0].size == (8, 8)
    with pytest.raises(InputError, match="does not read images"):
        read(file.read_bytes())


def test_a_pipe_gives_what_a_file_gives(on_text, tiny_bert, capsys, monkeypatch):
    perdure.run([*on_text, "benchmark.n_tasks=1", "method=finetune", "train.steps_per_task=2", "out=run"])
    TABLE.to_csv("rows.csv")
    content, expected = Path("rows.csv").read_bytes(), perdure_says(capsys, "predict", "run", "rows.csv")
    for arguments in ([], ["-"], [f"model.name={tiny_bert}"]):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert perdure_says(capsys, "predict", "run", *arguments) == expected
    assert "standard input has no rows" in perdure_says(capsys, "predict", "run", status=2)
    os.mkfifo("named")
    threading.Thread(target=Path("named").write_bytes, args=[content], daemon=True).start()
    assert perdure_says(capsys, "predict", "run", "named") == expected
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    assert "pipe them in" in perdure_says(capsys, "predict", "run", status=2)
