"""Exported classifiers, used as their users would use them, against `predict`."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import perdure
from made_up import customers
from support import GROWING, QUICK, perdure_says
from tiny_models import ENCODERS, VISION, WRITERS

BRIEF = ["benchmark=files", "method=finetune", "train.steps_per_task=3", "optimizer.lr=1e-2", "out=run"]
BRIEF += ["benchmark.max_train_rows=24", "benchmark.max_test_rows=4"]
CLASSES = "benchmark.scenario=class"
HEADS = {name: [CLASSES, f"head={name}"] for name in ("linear", "cosine", "lda", "ncm", "kda", "ranpac")}
for name in ("kda", "ranpac"):
    HEADS[name] += ["head.width=32", "head.keep_training=always"]
DEEPER = ["growth=depth", *GROWING, "train.steps_per_task=20", "train.batch_size=4", "benchmark.n_tasks=1"]
TEXTS = ["purr", " wet umbrella today\n", "the bark " * 40, "is of a whisker sunny unheard-of"]


@pytest.fixture
def train(tiny, text_tasks, image_tasks):
    def make(name, *more):
        model = ["model=mlp", "model.hidden=[8]"] if name == "mlp" else [f"model.name={tiny(name)}"]
        if name in (*VISION, "mlp"):
            return perdure.run([*BRIEF, f"benchmark.path={image_tasks}", *model, *more])
        return perdure.run([*BRIEF, f"benchmark.path={text_tasks}", *model, "model.max_length=24", *more])

    return make


def assert_predicts_alike(probabilities, rows, task=None, **loading):
    labels = json.loads(Path("out/labels.json").read_text())
    ours = list(perdure.load("run", **loading).predictions(rows, task))
    assert [labels[best] for best in probabilities.argmax(1)] == [row["prediction"] for row in ours]
    assert probabilities.max(1) == pytest.approx([row["probability"] for row in ours], abs=1e-3)
    assert probabilities.sum(1) == pytest.approx(1, abs=1e-4)


def run_onnx(inputs):
    session = onnxruntime.InferenceSession("out/model.onnx")
    assert [output.name for output in session.get_outputs()] == ["probabilities"]
    return session.run(None, dict(inputs))[0]


def assert_onnx_reads_texts_alike(texts, rows, task=None):
    """With the tokenizer's file alone, and with transformers."""
    encodings = Tokenizer.from_file("out/tokenizer.json").encode_batch(texts)
    theirs = hf.AutoTokenizer.from_pretrained("out")(texts, padding=True, truncation=True, return_tensors="np")
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    plain = {name: np.array([getattr(row, fields[name]) for row in encodings]) for name in theirs}
    for inputs in (plain, theirs):
        assert_predicts_alike(run_onnx(inputs), rows, task)


def images_of(folder):
    return [Image.open(path) for path in sorted(folder.glob("a/test/*/*.png"))[::3]]


@pytest.mark.parametrize(
    "settings",
    [
        *HEADS.values(),
        [CLASSES, "head=cosine", "head.align=true", "model.pooling=cls"],
        ["benchmark.scenario=domain", "model.pooling=native"],
        ["benchmark.n_tasks=1", "adapter=l2p"],
        ["benchmark.n_tasks=1", "adapter=coda_prompt", "adapter.layers=[0]"],
        DEEPER,
    ],
    ids=lambda settings: " ".join(settings[:3]),
)
@pytest.mark.sampled(6)
def test_onnx_with_any_head(settings, train, capsys):
    found = train("bert", *settings)
    assert bool(found["growth"]) == (settings is DEEPER)
    perdure_says(capsys, "export", "run", "--onnx", "--out", "out")
    assert_onnx_reads_texts_alike(TEXTS, TEXTS)


@pytest.mark.parametrize("name", sorted({*ENCODERS, *WRITERS, *VISION} - {"bert", "mamba", "mixtral"}))
@pytest.mark.sampled(31)
def test_onnx_of_any_architecture(name, train, image_tasks, capsys):
    train(name, "benchmark.n_tasks=1", *["model.head=linear"] * (name in WRITERS))
    perdure_says(capsys, "export", "run", "--onnx", "--out", "out")
    if name not in VISION:
        assert_onnx_reads_texts_alike(TEXTS, TEXTS)
        return
    images = [*images_of(image_tasks), Image.new("L", (30, 17), 90)]
    assert_predicts_alike(run_onnx(AutoImageProcessor.from_pretrained("out")(images, return_tensors="np")), images)


@pytest.mark.parametrize("head", ["lda", "linear"])
@pytest.mark.sampled(2)
def test_an_update_s_merged_and_retired_labels_are_exported_as_they_are_predicted(head, train, capsys):
    train("bert", *HEADS[head], "out=before")
    perdure_says(capsys, "update", "before", "labels.rename={cat:pet,dog:pet}", "labels.retire=[rain]", "--out", "run")
    perdure_says(capsys, "export", "run", "--onnx", "--out", "out")
    assert sorted(json.loads(Path("out/labels.json").read_text())) == ["bird", "pet", "sun"]
    assert_onnx_reads_texts_alike(TEXTS, TEXTS)
    Path("out").rename("onnx")
    said = perdure_says(capsys, "export", "run", "--merged", "--out", "out", status=2 * (head == "linear"))
    if head == "linear":
        assert "were merged" in said
    else:
        assert_predicts_alike(sentence_model(TEXTS), TEXTS)


def test_a_run_in_bfloat16_is_exported_in_float32(train, capsys):
    train("bert", "benchmark.n_tasks=1", "model.dtype=bfloat16")
    perdure_says(capsys, "export", "run", "--onnx", "--out", "out")
    inputs = hf.AutoTokenizer.from_pretrained("out")(TEXTS, padding=True, truncation=True, return_tensors="np")
    ours = [row["probability"] for row in perdure.load("run").predictions(TEXTS)]
    assert run_onnx(inputs).max(1) == pytest.approx(ours, abs=0.05)


def test_onnx_of_one_task_s_head_on_pairs(train, text_tasks, capsys):
    for file in text_tasks.glob("*/*.jsonl"):
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        copy = Path("pairs", file.relative_to(text_tasks))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text("".join(json.dumps(row | {"text_pair": row["text"][::2]}) + "\n" for row in rows))
    train("bert", "benchmark.path=pairs")
    assert "--task: animals, weather" in perdure_says(capsys, "export", "run", "--onnx", "--out", "out", status=2)
    perdure_says(capsys, "export", "run", "--onnx", "--task", "animals", "--out", "out")
    pairs = list(zip(TEXTS, reversed(TEXTS), strict=True))
    assert_onnx_reads_texts_alike(pairs, [{"text": a, "text_pair": b} for a, b in pairs], "animals")


@pytest.mark.parametrize("model", ["mlp", "module"])
@pytest.mark.sampled(2)
def test_onnx_on_plain_pixels(model, train, image_tasks, capsys):
    if model == "mlp":
        train("mlp", "benchmark.n_tasks=1")
    else:
        layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU())
        perdure.run([*BRIEF, f"benchmark.path={image_tasks}", "benchmark.n_tasks=1"], model=layers)
    perdure_says(capsys, "export", "run", "--onnx", "--trust", "--out", "out")
    images = images_of(image_tasks)
    pixels = AutoImageProcessor.from_pretrained("out")(images, return_tensors="np")
    assert_predicts_alike(run_onnx(pixels), images, trust=True)


def test_onnx_permutes_numbers_as_the_task_does(capsys):
    perdure.run([*QUICK, "method=finetune", "out=run"])
    perdure_says(capsys, "export", "run", "--onnx", "--task", "perm2", "--out", "out")
    x = np.random.default_rng(0).random((9, 64), np.float32)
    assert_predicts_alike(run_onnx({"x": x}), x, "perm2")


@pytest.mark.parametrize("columns", ["age,income", "age,income,region,plan,member"])
@pytest.mark.parametrize("label", ["churn", "[big,south]"])
@pytest.mark.sampled(2)
def test_onnx_takes_a_table_s_raw_columns(columns, label, capsys):
    customers(120).to_csv("rows.csv", index=False)
    data = ["benchmark.path=rows.csv", f"benchmark.label_column={label}", f"benchmark.feature_columns=[{columns}]"]
    perdure.run(["benchmark=files", *data, "train.steps_per_task=20", "out=run"])
    perdure_says(capsys, "export", "run", "--onnx", "--out", "out")
    new = customers(40, seed=1, regions=("north", "South", "Mars", ""))
    new.to_csv("new.csv", index=False)
    described = json.loads(Path("out/columns.json").read_text())
    assert onnxruntime.InferenceSession("out/model.onnx").get_modelmeta().custom_metadata_map == {"perdure_format": "1"}
    inputs = {
        own["name"]: new[own["name"]].astype(str if "categories" in own else np.float32).to_numpy() for own in described
    }
    probabilities = run_onnx(inputs if "region" in columns else {"x": np.stack(list(inputs.values()), axis=1)})
    if label == "churn":
        assert_predicts_alike(probabilities, new.to_dict("records"))
        return
    lines = perdure_says(capsys, "predict", "run", "new.csv").splitlines()
    ours = [json.loads(line)["probabilities"] for line in lines]
    labels = json.loads(Path("out/labels.json").read_text())
    assert probabilities == pytest.approx(np.array([[row[name] for name in labels] for row in ours]), abs=1e-3)


class CountsItsRows(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)) + len(x) * (len(x) == 2)


def test_an_export_that_predicts_otherwise_is_refused_and_leaves_nothing(image_tasks, capsys, monkeypatch):
    """The graph is traced on two rows."""
    settings = [*BRIEF, f"benchmark.path={image_tasks}", "benchmark.n_tasks=1", "adapter=none", "model.classifier=none"]
    perdure.run(settings, model=CountsItsRows(192, 4))
    before = set(Path().iterdir())
    command = ["export", "run", "--onnx", "--trust", "--out", "new/folder/out"]
    assert "does not predict as the run does" in perdure_says(capsys, *command, status=2)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "perdure[onnx]" in perdure_says(capsys, *command, status=2)
    assert set(Path().iterdir()) == before


def sentence_model(texts):
    """What sentence-transformers computes from these files, by its documentation."""
    inputs = hf.AutoTokenizer.from_pretrained("out")(texts, padding=True, truncation=True, return_tensors="pt")
    x, mask = hf.AutoModel.from_pretrained("out")(**inputs)[0].detach(), inputs["attention_mask"]
    for module in json.loads(Path("out/modules.json").read_text())[1:]:
        folder = Path("out", module["path"])
        if module["type"].endswith("Normalize"):
            x = x / x.norm(dim=1, keepdim=True)
        elif module["type"].endswith("Pooling"):
            x = torch.stack([row[: real.sum()].mean(0) for row, real in zip(x, mask, strict=True)])
        else:
            layer, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
            x = x @ layer["linear.weight"].T + layer.get("linear.bias", 0)
            x = x.relu() if config["activation_function"].endswith("ReLU") else x.softmax(1)
    return x.numpy()


@pytest.mark.parametrize("head", ["linear", "cosine", "lda", "ranpac"])
@pytest.mark.sampled(4)
def test_merged_text_at_its_default_pooling_is_a_sentence_transformer(head, train, capsys):
    train("bert", *HEADS[head])
    assert "SentenceTransformer" in perdure_says(capsys, "export", "run", "--merged", "--out", "out")
    assert_predicts_alike(sentence_model(TEXTS), TEXTS)


@pytest.mark.parametrize(("name", "pooling"), [("dinov2", "mean"), ("resnet", "mean"), ("vit", "cls")])
@pytest.mark.sampled(3)
def test_merged_images_are_a_transformers_classifier_where_that_reads_the_same(
    name, pooling, train, image_tasks, capsys
):
    train(name, f"model.pooling={pooling}")
    perdure_says(capsys, "export", "run", "--merged", "--task", "b", "--out", "out")
    images = images_of(image_tasks)
    theirs = [row[0] for row in hf.pipeline("image-classification", "out")(images)]
    ours = list(perdure.load("run").predictions(images, "b"))
    assert [row["label"] for row in theirs] == [row["prediction"] for row in ours]
    assert [row["score"] for row in theirs] == pytest.approx([row["probability"] for row in ours], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "settings", "flag", "message"),
    [
        ("bert", HEADS["kda"], "--merged", "has the layers of head=kda. Export it with --onnx"),
        ("vit", ["benchmark.n_tasks=1"], "--merged", "does not read the features that model.pooling=mean"),
        ("t5", ["benchmark.n_tasks=1", "model.head=linear"], "--merged", "would not read"),
        ("llama", ["benchmark.n_tasks=1"], "--onnx", "answers in words. Export it with --merged"),
        ("mamba", ["benchmark.n_tasks=1", "model.head=linear"], "--onnx", "An ONNX graph is traced"),
    ],
)
@pytest.mark.sampled(5)
def test_what_a_format_cannot_hold_is_refused_with_a_remedy_that_works(name, settings, flag, message, train, capsys):
    train(name, *settings)
    assert message in perdure_says(capsys, "export", "run", flag, "--out", "out", status=2)
    assert [path.name for path in Path().iterdir()] == ["run"]
    perdure_says(capsys, "export", "run", "--merged" if flag == "--onnx" else "--onnx", "--out", "out")
    if flag == "--merged":
        perdure_says(capsys, "export", "run", "--merged", "--features", "--out", "features")
        assert not hf.AutoConfig.from_pretrained("features").id2label
