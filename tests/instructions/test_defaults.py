"""What a language model's run chooses when it is told nothing: layers, steps, the length of prompts and the metric."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers as hf

import perdure
from perdure.data.texts import TextRows
from perdure.distributed import memory
from perdure.models.hf.model import HuggingFace
from perdure.models.network import DataShape
from perdure.storage.folder import RunFolder
from perdure.tasks.kinds.default_metric import default_metric
from support import events, losses, perdure_says
from tiny_models import WORDS

OF_LLAMA = ["down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj"]


def sentence(draw, words):
    return " ".join(draw.choices(WORDS, k=words))


def write_task(name, prompt_words=4, answer_words=1, rows=20, huge=0):
    """With `huge`, one training row has a prompt of so many words."""
    draw = random.Random(name)
    Path("tasks", name).mkdir(parents=True)
    for split, count in (("train", rows), ("validation", 2), ("test", 3)):
        lengths = [prompt_words] * count + [huge] * bool(huge and split == "train")
        lines = [{"prompt": sentence(draw, words), "response": sentence(draw, answer_words)} for words in lengths]
        Path("tasks", name, f"{split}.jsonl").write_text("\n".join(map(json.dumps, lines)))


@pytest.fixture
def first_run(tiny):
    return ["benchmark=files", "benchmark.path=tasks", f"model.name={tiny('llama')}", "method=finetune"]


@pytest.fixture
def plan(first_run, capsys):
    """One field of each task's plan."""

    def field(name, *more):
        return [task[name] for task in json.loads(perdure_says(capsys, "plan", "--json", *first_run, *more))["tasks"]]

    return field


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("llama", OF_LLAMA),
        ("gpt2", ["c_attn", "c_fc", "c_proj"]),
        ("t5", ["k", "o", "q", "v", "wi", "wo"]),
        ("mixtral", ["k_proj", "o_proj", "q_proj", "v_proj"]),
        ("mamba", ["in_proj", "x_proj"]),
    ],
)
def test_lora_adapts_the_blocks_but_no_output_layer_expert_or_router(name, targets, tiny):
    network = HuggingFace(str(tiny(name))).build(DataShape("text", None, "responses"), placement=None)
    assert network.default_targets() == targets


def test_a_small_task_gets_enough_steps_unless_its_length_is_given(plan):
    write_task("0-tiny")
    write_task("1-small", rows=170)
    write_task("2-large", rows=1100)
    write_task("3-long-answers", answer_words=40)
    assert plan("steps") == [30 * 2, 19 * 11, 3 * 69, 3 * 2]
    assert plan("epochs", "+per_task.2-large.train.epochs=1") == [30, 19, 1, 3]
    assert plan("steps", "train.epochs=3") == [6, 33, 3 * 69, 6]
    assert plan("steps", "train.steps_per_task=5") == [5] * 4


def test_the_many_epochs_of_a_tiny_task_are_not_all_validated(first_run):
    write_task("small")
    found = perdure.run(first_run)
    assert [event["step"] for event in events(found["folder"], "validation")] == list(range(6, 61, 6))


def test_the_limit_follows_each_tasks_prompts_but_not_one_huge_row(plan, first_run, tiny, capsys):
    write_task("1-short")
    write_task("2-long", prompt_words=300, huge=5000)
    write_task("3-beyond-the-model", prompt_words=3000, rows=2)
    assert (plan("max_length"), plan("truncated")) == ([256, 768, 2048], [0, 1, 7])
    assert plan("max_length", "model.max_length=100") == [100] * 3
    printed = " ".join(perdure_says(capsys, "plan", *first_run).split())
    assert "epochs lr metric max_length" in printed and "2-long 21 2 3 60 30 0.001 exact_match 768" in printed
    assert "LoRA adapts the layers named q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj." in printed


def test_a_tasks_limit_is_kept_for_continuing_scoring_and_predicting(first_run, capsys, warnings):
    write_task("1-short")
    write_task("2-long", prompt_words=300, rows=4)
    perdure.run([*first_run, "benchmark.n_tasks=1", "train.steps_per_task=1", "out=first"])
    both = perdure.run(["init_from=first", "benchmark.n_tasks=2", "out=both"])
    assert both["truncated"] == {"1-short": 0, "2-long": 0}
    assert json.loads(perdure_says(capsys, "evaluate", "both", "--json"))["scores"] == both["matrix"][-1]
    model, prompt = perdure.load("both"), sentence(random.Random(0), 700)
    model.predict([prompt])
    model.predict([prompt], "2-long")
    assert "truncated" not in warnings()
    model.predict([prompt], "1-short")
    assert "1 rows were truncated" in warnings()


def test_blocks_are_recomputed_if_the_run_would_not_fit_otherwise(first_run, monkeypatch):
    write_task("long", prompt_words=300, rows=4)
    settings = [*first_run, "train.steps_per_task=2"]
    roomy, recomputed = perdure.run(settings), []
    monkeypatch.setattr(memory, "host_capacity", lambda: 10**6)
    monkeypatch.setattr("perdure.models.hf.network.HubNetwork.checkpoint_blocks", lambda _: recomputed.append(True))
    perdure.run([*settings, "model.gradient_checkpointing=false"])
    assert not recomputed and not roomy["warnings"]
    tight = perdure.run([*settings, "out=tight"])
    assert recomputed and "turns on model.gradient_checkpointing" in tight["warnings"][0]
    assert RunFolder(Path("tight")).read_config()["model"]["gradient_checkpointing"] is None
    assert losses("tight") == losses(roomy["folder"])


@pytest.mark.parametrize(
    ("answer", "metric"),
    [
        ("card {n}", "exact_match"),
        ("<think>first this, then that, and so it must be {n}</think> {n}", "exact_match"),
        ("Thank you for writing, we will reply within two working days.", "exact_match"),
        ("It was the {n} time that we had been there.", "rouge_l"),
        ("今日はとても良い天気ですね{n}", "rouge_l"),
    ],
)
def test_the_metric_follows_the_answers(answer, metric):
    rows = [{"prompt": f"question {n}", "response": answer.format(n=n)} for n in range(6)]
    assert default_metric([TextRows.of_records(rows * 2)]) == metric  # a repeated row makes no stock reply


def test_each_task_has_its_own_metric_unless_one_is_given(plan):
    write_task("1-words")
    write_task("2-paragraphs", answer_words=30)
    assert plan("metric") == ["exact_match", "rouge_l"]
    assert plan("metric", "benchmark.metric=exact_match") == ["exact_match"] * 2


def test_the_loss_of_the_answers_as_a_metric(first_run, tiny, capsys):
    write_task("paragraphs", answer_words=12)
    settings = ["benchmark.metric=loss", "train.steps_per_task=10", "optimizer.lr=0.01", "evaluation.predictions=true"]
    found = perdure.run([*first_run, *settings, "out=run"])
    model, tokenizer = (kind.from_pretrained(tiny("llama")) for kind in (hf.AutoModelForCausalLM, hf.AutoTokenizer))
    by_row = []  # all have equally many tokens
    for row in map(json.loads, Path("tasks/paragraphs/test.jsonl").read_text().splitlines()):
        prompt, answer = tokenizer([f"{row['prompt']}\nAnswer:", f"{row['response']} </s>"]).input_ids
        labels = torch.tensor([[-100] * len(prompt) + answer])
        by_row.append(model(torch.tensor([prompt + answer]), labels=labels).loss.item())
    assert (found["metric"], found["higher_is_better"]) == ("loss", False)
    assert found["untrained"] == pytest.approx([sum(by_row) / 3], rel=1e-5) != found["matrix"][0]
    assert json.loads(perdure_says(capsys, "evaluate", "run", "--json"))["scores"] == found["matrix"][0]
    assert isinstance(perdure.load("run").predict(["the cat"])[0], str)
