"""What is trained of a conversation, under the chat templates of real models."""

import numpy as np
import pytest
import torch
import transformers as hf

import perdure
from chat_models import TEMPLATES, conversation, questions, write_rows, write_task
from perdure import InputError
from perdure.benchmarks.folders import read_alone
from perdure.models.hf import HuggingFace
from perdure.models.network import DataShape
from perdure.objectives.generative import Generation
from support import perdure_says

LONG = conversation("purr today", "wet umbrella", "a nest?", "hot, bright", "and the leash", "bark fetch")


def encoded(folder, *conversations, system_prompt=None, **settings):
    network = HuggingFace(str(folder), **settings).build(DataShape("text", outputs="responses"))
    rows, _ = read_alone(write_rows("rows.jsonl", [{"messages": turns} for turns in conversations]))
    objective = Generation(constants={"task": "t"}, system_prompt=system_prompt).sized([rows], network)
    return network, objective.encode(rows, network)


def prompt_of(network, rows):
    return network.tokenizer.decode(rows.prompts.row(0))


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_trained_tokens_are_the_assistants_turns_and_their_ends(name, chat_model):
    with_system = [{"role": "system", "content": "some shade"}] * (name != "gemma") + LONG
    conversations = [with_system, LONG[:2], LONG[:4]]
    arguments = {"enable_thinking": False} if name == "qwen3" else {}
    network, rows = encoded(chat_model(name), *conversations, max_length=400, template_args=arguments)
    batch, tokenizer, end = rows.batch(np.arange(3)), network.tokenizer, TEMPLATES[name][0]
    logits, clock = network.features(batch.inputs), {"date_string": "26 Jul 2024"}
    for row, turns in enumerate(conversations):
        # The independent side: the template's own text of the whole conversation, searched for each answer.
        text = tokenizer.apply_chat_template(turns, tokenize=False, **arguments, **clock)
        whole, labels = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True), []
        answers = [turn["content"] for turn in turns if turn["role"] == "assistant"]
        spans = [(text.index(answer), text.index(end, text.index(answer)) + len(end)) for answer in answers]
        for token, (first, last) in zip(whole.input_ids, whole.offset_mapping, strict=True):
            labels.append(token if any(first < stop and last > start for start, stop in spans) else -100)
        labels = torch.tensor(labels)
        real = batch.targets[row] != -100
        assert batch.targets[row, real].tolist() == labels[labels != -100].tolist()
        assert [part.strip() for part in tokenizer.decode(batch.targets[row, real]).split(end)] == [*answers, ""]
        theirs = network.backbone(input_ids=torch.tensor([whole.input_ids])).logits[0, :-1][labels[1:] != -100]
        torch.testing.assert_close(logits[row, real], theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3_2", "gemma3", "phi3"])
def test_an_exported_model_stops_by_itself(name, chat_model, capsys):
    write_task("tasks/one", [{"messages": conversation(question, "wet umbrella")} for question, _ in questions(14)], 2)
    settings = ["benchmark=files", "benchmark.path=tasks", f"model.name={chat_model(name)}", "adapter=none"]
    settings += ["method=finetune", "train.steps_per_task=25", "train.batch_size=4", "optimizer.lr=1e-2", "out=run"]
    settings += ["+model.template_args.enable_thinking=false"] * (name == "qwen3")
    assert perdure.run(settings)["matrix"] == [[1.0]]
    perdure_says(capsys, "export", "run", "--merged", "--out", "merged")
    tokenizer, model = hf.AutoTokenizer.from_pretrained("merged"), hf.AutoModelForCausalLM.from_pretrained("merged")
    inputs = tokenizer.apply_chat_template(conversation("a purr"), add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(written) == f"wet umbrella{TEMPLATES[name][0]}"


def test_a_system_turn_is_the_rows_or_else_the_settings_or_else_the_templates(chat_model):
    for turns, given, expected in (
        (conversation("a", "wet", system="own"), "set", "own"),
        (conversation("a", "wet"), "set", "set"),
        (conversation("a", "wet"), None, "You are a helpful AI assistant named SmolLM, trained by Hugging Face"),
    ):
        prompt = prompt_of(*encoded(chat_model("smollm2"), turns, system_prompt=given))
        assert prompt.startswith(f"<|im_start|>system\n{expected}<|im_end|>\n<|im_start|>user\na<|im_end|>")


def test_a_template_gets_its_arguments_and_a_fixed_date(chat_model, warnings):
    assert "Today Date: 26 Jul 2024" in prompt_of(*encoded(chat_model("llama3_2"), LONG[:2]))
    assert "Today Date: 03 Feb 2025" in prompt_of(
        *encoded(chat_model("llama3_2"), LONG[:2], template_date="2025-02-03")
    )
    assert not warnings()
    assert prompt_of(*encoded(chat_model("qwen3"), LONG[:2], template_args={"thinks": 0})).endswith("assistant\n")
    assert "+model.template_args.enable_thinking=false" in warnings() and "thinks has no effect" in warnings()
    without = encoded(chat_model("qwen3"), LONG[:2], template_args={"enable_thinking": False})
    assert prompt_of(*without).endswith("<think>\n\n</think>\n\n")


def test_a_long_conversation_loses_its_oldest_turns(chat_model):
    turns, seen = [{"role": "system", "content": "some shade"}, *LONG], []
    tokenizer = hf.AutoTokenizer.from_pretrained(chat_model("phi3"))
    wholes = [
        tokenizer.apply_chat_template([turns[0], *turns[start:-1]], add_generation_prompt=True)["input_ids"]
        for start in (1, 3, 5)
    ]
    for limit in sorted({len(whole) - less for whole in wholes for less in (0, 1)}, reverse=True):
        network, rows = encoded(chat_model("phi3"), turns, max_length=limit)
        prompt = rows.prompts.row(0).tolist()
        assert len(prompt) <= limit and rows.truncated_rows() == (prompt != wholes[0])
        assert tokenizer.decode(prompt).startswith("<|system|>\nsome shade<|end|>\n<|user|>")
        assert tokenizer.decode(rows.responses.row(0)).endswith("bark fetch<|end|>")
        seen.append(prompt)
    assert seen[:-1] == [wholes[0], wholes[1], wholes[1], wholes[2], wholes[2]]
    assert prompt_of(network, rows).endswith("the leash<|end|>\n<|assistant|>\n")


@pytest.mark.parametrize(
    ("name", "turns", "message"),
    [
        ("gemma", conversation("a", "wet", system="own"), "rejects these turns.*System role not supported"),
        ("phi3", [*LONG[:2], {"role": "tool", "content": "7"}, LONG[3]], "leaves out the turn by 'tool'"),
    ],
)
def test_a_role_that_the_template_does_not_take_is_named_by_file_and_line(name, turns, message, on_chats, chat_model):
    rows = [{"messages": conversation(*pair)} for pair in questions(26)]
    write_task("tasks/two", [*rows[:7], {"messages": turns}, *rows[7:]])
    with pytest.raises(InputError, match=rf"two/train.jsonl, line 8: .*{message}"):
        perdure.run([*on_chats, f"model.name={chat_model(name)}", "out=run"])


def test_without_a_template_every_answer_is_trained_too(tiny):
    network, rows = encoded(tiny("llama"), conversation("purr", "wet", "nest", "hot bright"))
    assert prompt_of(network, rows) == "purr wet </s> nest"
    assert network.tokenizer.decode(rows.responses.row(0)) == "wet </s> hot bright </s>"
