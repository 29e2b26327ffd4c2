"""Compares exports with `perdure predict`, row by row, for real texts, images and tables.

    python benchmarks/exports_agree.py DIR WORK [texts] [images] [tables]

DIR has the real data sets, and WORK is a new folder. It needs sentence-transformers.
"""

import contextlib
import io
import json
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import pandas
from PIL import Image

from perdure import cli

INTENTS = Path(__file__).parents[1] / "examples" / "intents.csv"


def perdure(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(list(map(str, arguments))) == 0
    return output.getvalue()


def compare(run, file, readers, *settings):
    """Trains `run`. `readers` has, for each flag of `export`, a function from that folder to the probabilities."""
    perdure("run", "experiment=classes", *settings, f"out={run}")
    ours = list(map(json.loads, perdure("predict", run, file).splitlines()))
    for flag, reader in readers.items():
        perdure("export", run, flag, "--out", out := Path(f"{run}{flag}"))
        labels, theirs = json.loads((out / "labels.json").read_text()), np.asarray(reader(out))
        same = sum(labels[best] == row["prediction"] for best, row in zip(theirs.argmax(1), ours, strict=True))
        largest = np.abs(theirs.max(1) - [row["probability"] for row in ours]).max()
        print(f"{run.name} {flag}: {same} of {len(ours)} labels agree, and probabilities to {largest:.0e}", flush=True)


def run_onnx(out, batches):
    session = onnxruntime.InferenceSession(out / "model.onnx")
    return np.concatenate([session.run(None, dict(inputs))[0] for inputs in batches])


def texts(data, work):
    from sentence_transformers import SentenceTransformer
    from tokenizers import Tokenizer

    rows = pandas.read_json(data / "clinc150/banking/test.jsonl.gz", lines=True)["text"].tolist()
    pandas.DataFrame({"text": rows}).to_csv(file := work / "texts.csv")

    def onnx(out):
        tokenizer = Tokenizer.from_file(str(out / "tokenizer.json"))
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        batches = (tokenizer.encode_batch(rows[start : start + 32]) for start in range(0, len(rows), 32))
        return run_onnx(out, ({k: [getattr(row, v) for row in batch] for k, v in fields.items()} for batch in batches))

    compare(work / "texts-kda", file, {"--onnx": onnx}, f"benchmark.path={INTENTS}")
    readers = {"--merged": lambda out: SentenceTransformer(str(out)).encode(rows)}
    compare(work / "texts-lda", file, readers, f"benchmark.path={INTENTS}", "head=lda", "head.keep_training=always")


def images(data, work):
    import transformers

    table = pandas.read_parquet(data / "cifar100/test.parquet")
    for label in ("apple", "bear", "bicycle", "whale"):
        for number, image in enumerate(table[table["label"] == label]["image"][:25]):
            place = work / "train" / label if number < 10 else work / "new"
            place.mkdir(parents=True, exist_ok=True)
            Image.open(io.BytesIO(image["bytes"])).save(place / f"{label}-{number}.png")
    rows = [Image.open(path) for path in sorted((work / "new").iterdir())]

    def onnx(out):
        return run_onnx(out, [transformers.AutoImageProcessor.from_pretrained(out)(rows, return_tensors="np")])

    def merged(out):
        labels = json.loads((out / "labels.json").read_text())
        answers = transformers.pipeline("image-classification", str(out))(rows)
        return [[{one["label"]: one["score"] for one in row}[label] for label in labels] for row in answers]

    settings = [f"benchmark.path={work / 'train'}", "head=lda", "method=frozen"]
    compare(work / "images-lda", work / "new", {"--onnx": onnx, "--merged": merged}, *settings)


def tables(data, work):
    from sklearn import datasets

    for name in ("wine", "breast_cancer"):
        table = getattr(datasets, f"load_{name}")(as_frame=True).frame.rename(columns={"target": "label"})
        table.to_csv(file := work / f"{name}.csv", index=False)
        x = table.drop(columns="label").to_numpy(np.float32)
        compare(work / name, file, {"--onnx": lambda out, x=x: run_onnx(out, [{"x": x}])}, f"benchmark.path={file}")


if __name__ == "__main__":
    data, work = map(Path, sys.argv[1:3])
    work.mkdir(exist_ok=True)
    for kind in (texts, images, tables):
        if kind.__name__ in sys.argv[3:] or not sys.argv[3:]:
            kind(data, work.absolute())
