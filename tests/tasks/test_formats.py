"""Tables in every format and state give the same task as the clean JSON Lines file."""

import csv
import gzip
import io
import json
import unicodedata
from pathlib import Path

import datasets
import pytest

from perdure import InputError
from perdure.data.reading import tables
from perdure.data.reading.columns import Columns
from perdure.data.reading.passages import read_passages

ROWS = [("café, €5; cheap", "NA"), ('"So" she said\n\nand left', "01"), ("a|b\\n", "None"), ("007", "1.0"), ("e", "NA")]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def table(rows=ROWS, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, **({"lineterminator": "\n"} | dialect)).writerows([header, *rows])
    return out.getvalue()


def read(name, content, **columns):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    arrow = tables.read_table(Path(name), Columns(**columns)).arrow
    return [tuple(row.values()) for row in arrow.drop_columns("place").to_pylist()]


VARIANTS = {
    "clean.csv": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "mac.csv": table().replace("\n", "\r"),
    "windows.csv": table(delimiter=";").encode("cp1252"),
    "unicode.tsv": table(delimiter="\t").encode("utf-16"),
    "tabs.csv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": 'Reviews, "final"\nlabel counts below,\n,\n\n' + table(),
    "blank rows.csv": table([ROWS[0], (), ("", ""), (" ",), *ROWS[1:], ()]),
    "case.CSV": table(header=(" Text", "LABEL ")),
    "spaces.csv": table([(text, f"\xa0{label} ") for text, label in ROWS]),
    "typed.csv": "text, label\n" + "".join(f'"{t.replace(chr(34), chr(34) * 2)}" , "{label}" \n' for t, label in ROWS),
    "index.csv": table([(i, label, text, "") for i, (text, label) in enumerate(ROWS)], ("", "label", "text", "")),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "packed.csv.gz": gzip.compress(table().encode()),
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}).encode("utf-16"),
    "list.jsonl": json.dumps(RECORDS),
    "decomposed.csv": unicodedata.normalize("NFD", table()),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_table_as_people_save_it(name):
    assert read(name, VARIANTS[name]) == ROWS


def test_a_tsv_that_quotes_nothing_keeps_its_quotes_and_its_rows():
    rows = [('"It began', "a"), ("so", "b"), ('and ended"', "a"), ('5" nails', "b")]
    assert read("plain.tsv", "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)) == rows


def test_parquet_with_named_classes():
    names = ["NA", "01", "None", "1.0"]
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=names)})
    datasets.Dataset.from_list([r | {"label": names.index(r["label"])} for r in RECORDS], features).to_parquet(
        "t.parquet"
    )
    assert read("t.parquet", Path("t.parquet").read_bytes()) == ROWS


def test_columns_by_name_and_by_template():
    content = "title,body,other,stars,prompt,response\nA,b,c,5,p,r\n"
    assert read("t.csv", content, text="{title}: {body}", text_pair="other", label="stars") == [("A: b", "c", "5")]
    assert read("t.csv", content) == [("p", "r")]
    assert read("t.csv", content, text="body", label=None) == [("b",)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "My data\ntext,lable\na,b\n", r"t.csv, line 2: there is no column 'label'. Did you mean 'lable'"),
        ("t.csv", "good film,pos\nbad film,neg\n", r"line 1: there is no column 'text'"),
        ("t.csv", 'text,label\n"a\nb",x\nwell, yes,x\n', r"line 4: 3 fields, but the header has 2"),
        ("t.csv", "text,label,\nwell, yes,x\n", r"line 2: 3 fields"),
        ("t.csv", "text,label\na,x\nbroken\nline,x\n", r"line 3: 'label' is empty"),
        ("t.csv", 'text,label\na,x\n"open,x\nb,y\n', r"line 3: a double quote is left open"),
        ("t.csv", "text,label,Label ,label\na,x,y,z\n", r"two columns named 'label'"),
        ("t.csv", "text,label,prompt,response\na,b,c,d\n", r"columns for text \+ label and for prompt \+ response"),
        ("t.csv", "text,label\na,x\nb,#DIV/0!\n", r"line 3: 'label' is empty"),
        ("t.csv", "text,label\n", "has no rows"),
        ("t.csv", "", "has no rows"),
        ("t.csv", table().encode("utf-16-le"), "UTF-16 with a byte-order mark. Save it as UTF-8"),
        ("t.csv", b"text,label\n\x81\x8d,x\n", "not text in UTF-8"),
        ("t.csv", f"text,label\n{'a' * 1_000_001},x\n", r"line 2: a row may have at most 1,000,000"),
        ("t.json", '[{"text": "a", "label": 1},\n{"text": "b" "label": 1}]', r"line 2: not valid JSON"),
        ("t.json", '[{"text": "a", "label": 1}, {"text": "b"}]', r"row 2: there is no column 'label'"),
        ("t.json", "[" * 100_000, "nested too deeply"),
        ("t.parquet", "text,label", "not a readable Parquet file"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_place(name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_a_damaged_utf8_file_is_shown_as_it_is_read(warnings):
    read("t.csv", "text,label\ncafé,x\n".encode() + b"\xff,y\n")
    assert "read as Windows-1252" in warnings() and "If 'Ã©' in line 2 looks wrong" in warnings()


@pytest.mark.parametrize("text", ["ÉTÉ ½ ©™", "∑∫√≤", "😂😂 ¯\\_(ツ)_/¯", "£5", '<meta charset="koi8-r"> é'])
def test_no_guess_overrules_valid_utf8(text, warnings):
    assert read("t.csv", table([(text, "x")])) == [(text, "x")] and not warnings()


def test_too_many_classes_are_refused_before_the_rest_is_read(monkeypatch):
    monkeypatch.setattr(tables, "MAX_CLASSES", 10)
    with pytest.raises(InputError, match="over 10 different labels"):
        read("t.csv", table([("a", i) for i in range(20)]) + '"broken')


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", " \n"), ("cp1252", "\r")])
def test_plain_text_as_people_save_it_loses_no_word(encoding, ending):
    text = "\n".join(f"Línea {i} “of” the{' long' * (i % 30)} book" for i in range(99))
    Path("clean.txt").write_text(text, encoding="utf-8")
    Path("saved.txt").write_bytes((text + "\n").replace("\n", ending).encode(encoding))
    clean, saved = (read_passages(Path(name), 100).arrow["text"].to_pylist() for name in ("clean.txt", "saved.txt"))
    assert saved == clean
    assert " ".join(clean).split() == text.split()
    assert max(map(len, clean)) <= 100
