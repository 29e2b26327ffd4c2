"""`evaluation.predictions=true`, for every kind of task."""

from pathlib import Path
from statistics import fmean

import pytest

import perdure
from chat_models import read_rows
from support import QUICK


@pytest.mark.parametrize("kind", ["digits", "classes", "images", "written labels", "responses"])
def test_the_rows_scores_make_the_matrix(kind, on_text, on_chats, image_tasks, tiny):
    settings = {
        "digits": QUICK,
        "classes": [*on_text, "benchmark.scenario=class"],
        "images": ["benchmark=files", f"benchmark.path={image_tasks}", f"model.name={tiny('vit')}"],
        "written labels": [*on_text, f"model.name={tiny('llama')}"],
        "responses": [*on_chats, "benchmark.metric=edit_similarity"],
    }[kind]
    found = perdure.run([*settings, "train.steps_per_task=6", "evaluation.predictions=true", "out=run"])
    for number, (after, scores) in enumerate(zip(found["tasks"], found["matrix"], strict=True), start=1):
        for task, score in zip(found["tasks"], scores, strict=True):
            file = Path(f"run/predictions/{number:02}-{after}/{task}.jsonl")
            assert file.exists() == (score is not None)
            if score is not None:
                rows = read_rows(file)
                assert [row["row"] for row in rows] == list(range(found["rows"][task]["test"]))
                assert fmean(row["score"] for row in rows) == pytest.approx(score)
                assert all(isinstance(row[key], str) for row in rows for key in ("target", "prediction"))
                assert kind == "responses" or all(row["score"] == (row["target"] == row["prediction"]) for row in rows)


def test_a_sampled_row_keeps_its_number_in_the_file(on_text, text_tasks):
    perdure.run([*on_text, "train.epochs=1", "benchmark.max_test_rows=7", "evaluation.predictions=true", "out=run"])
    saved, file = read_rows("run/predictions/02-weather/animals.jsonl"), read_rows(text_tasks / "animals/test.jsonl")
    assert [{"text": row["input"], "label": row["target"]} for row in saved] == [file[row["row"]] for row in saved]
    assert len(saved) == 7 < saved[-1]["row"]


def test_a_text_and_a_regression_have_their_loss(on_corpus):
    for name, settings in (("text", [*on_corpus, "growth=none"]), ("numbers", ["experiment=lora_demo"])):
        found = perdure.run([*settings, "train.steps_per_task=2", "evaluation.predictions=true", f"out={name}"])
        task = found["tasks"][0]
        scores = [row["score"] for row in read_rows(f"{name}/predictions/01-{task}/{task}.jsonl")]
        assert len(scores) == found["rows"][task]["test"]
        assert fmean(scores) == pytest.approx(found["matrix"][0][0], rel=0.02 if name == "text" else 1e-5)
