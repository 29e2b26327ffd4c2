"""`method=self_distill`, against a loop written with PEFT."""

from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as hf

import perdure
from chat_models import conversation, questions, write_rows
from perdure import InputError
from perdure.extending import UnlabelledText
from perdure.models.hf.model import HuggingFace
from perdure.models.network import DataShape
from support import assert_close, assert_same_run, checkpoint, events, interrupt, perdure_says, result

TEXT = "the wet umbrella is very bright today"


@pytest.mark.parametrize(("source", "temperature", "pack"), [("prompts", 1, True), ("file", 2, False)])
def test_the_steps_are_those_of_a_plain_loop(source, temperature, pack, on_chats, chat_model):
    folder, turns = chat_model("phi3"), conversation("a purr of meow", "wet")
    for split, row in (("train", turns), ("validation", conversation("a", "b")), ("test", conversation("c", "d"))):
        write_rows(f"single/one/{split}.jsonl", [{"messages": row}] * 2)
    model = peft.get_peft_model(
        hf.AutoModelForCausalLM.from_pretrained(folder), peft.LoraConfig(r=2, init_lora_weights=False)
    )
    model.save_pretrained("start")
    Path("text.txt").write_text(TEXT)
    settings = ["benchmark.path=single", "adapter.init=start", "optimizer=sgd", "optimizer.momentum=0", "guard=none"]
    settings += ["schedule=constant", "method=self_distill", "method.strength=3", f"method.temperature={temperature}"]
    settings += ["method.path=text.txt"] * (source == "file")
    perdure.run([*on_chats, *settings, f"train.pack={pack}", "optimizer.lr=1e-2", "out=run"])

    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
    answer = tokenizer("wet<|end|>").input_ids
    unlabelled = torch.tensor([prompt if source == "prompts" else tokenizer(TEXT).input_ids])
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-2)
    for _ in range(3):
        with torch.no_grad(), model.disable_adapter():
            teacher = (model(unlabelled).logits[0, :-1] / temperature).log_softmax(-1)
        student = (model(unlabelled).logits[0, :-1] / temperature).log_softmax(-1)
        divergence = 3 * temperature**2 * (teacher.exp() * (teacher - student)).sum(-1).mean()
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        optimizer.zero_grad()
        (loss + divergence).backward()
        optimizer.step()
    ours = peft.load_peft_weights("run/adapters/01-one", device="cpu")
    assert_close(ours, peft.get_peft_model_state_dict(model), 1e-5)
    assert events("run", "step")[-1]["divergence"] > 0.01
    assert any("pulls back the one that the run starts from" in text for text in result("run")["warnings"])


def test_a_long_conversation_keeps_its_answer_and_its_template_beside_tasks_of_plain_text(chat_model):
    network = HuggingFace(str(chat_model("phi3")), max_length=20).build(DataShape("text", outputs="text"))
    text = UnlabelledText(write_rows("chats.jsonl", [{"messages": conversation("a " * 99, "wet")}]))
    (passage,) = text.passages(1, network, np.random.default_rng(0))
    assert network.tokenizer.decode(passage.tokens).endswith(" a<|end|>\n<|assistant|>\nwet<|end|>")
    assert len(passage.tokens) <= 22 and not network.text.chat


def test_it_keeps_the_loss_on_its_text_and_stores_no_teacher(on_chats):
    rows = [{"text": question} for question, _ in questions(30, seed=7)]
    write_rows("probes/text/test.jsonl", rows)
    settings = [*on_chats, "probes.path=probes", "train.steps_per_task=10"]
    plain = perdure.run([*settings, "out=plain"])
    kept = perdure.run([*settings, "method=self_distill", "method.path=probes/text/test.jsonl", "method.strength=30"])
    assert abs(kept["metrics"]["probe_change"]) < abs(plain["metrics"]["probe_change"]) / 3
    assert not any(isinstance(value, torch.Tensor) for value in checkpoint(kept["folder"])["method"].values())


@pytest.mark.parametrize("name", ["llama-chat", "t5"])
def test_it_resumes_exactly_also_in_a_combination(name, on_chats, tiny, capsys):
    write_rows("chats.jsonl", [{"messages": conversation("a", "wet", *pair)} for pair in questions(9, seed=3)])
    settings = [*on_chats, f"model.name={tiny(name)}", "method=ewc_pp+self_distill", "adapter.dropout=0.1"]
    settings += ["method.self_distill.path=chats.jsonl", "method.self_distill.max_tokens=5"]
    perdure.run([*settings, "out=whole"])
    interrupt([*settings, "out=run"], step=4)
    Path("chats.jsonl").rename("moved.jsonl")
    perdure_says(capsys, "resume", "run", "method.self_distill.path=moved.jsonl")
    assert_same_run("run", "whole")


def test_what_it_needs_is_said_before_training(on_chats, on_text):
    for settings, message in (
        (on_text, "answers in words"),
        ([*on_chats, "adapter=none"], "LoRA"),
        ([*on_chats, "method.path=gone.txt"], "gone.txt is not a file"),
    ):
        with pytest.raises(InputError, match=message):
            perdure.run([*settings, "method=self_distill", "out=run"])
    assert not Path("run").exists()
