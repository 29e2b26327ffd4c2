"""What is exported is what was scored, in plain transformers and PEFT."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf

import perdure
from chat_models import questions, write_task
from perdure import InputError
from perdure.lora import lora_layers
from perdure.lora.peft_reader import StoredAdapter, check_base, read_adapter
from support import QUICK, assert_close, perdure_says

BRIEF = ["method=finetune", "train.steps_per_task=2", "train.batch_size=4"]
MEDDLING = {"do_sample": True, "temperature": 2.0, "repetition_penalty": 5.0, "no_repeat_ngram_size": 1}
MEDDLING |= {"num_beams": 2, "min_new_tokens": 9, "suppress_tokens": list(range(5, 20)), "forced_eos_token_id": 27}


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_plain_generation_gives_perdures_answers(name, tiny, capsys):
    shutil.copytree(tiny(name), "base")
    settings = Path("base/generation_config.json")
    own = json.loads(settings.read_text()) | {"_from_model_config": False, "eos_token_id": [1, 24]}
    settings.write_text(json.dumps(own | MEDDLING))
    write_task("tasks/one", [{"prompt": text, "response": f"the very {word} is wet"} for text, word in questions(14)])
    perdure.run([*BRIEF, "benchmark=files", "benchmark.path=tasks", "model.name=base", "optimizer.lr=1e-2", "out=run"])
    asked = [question for question, _ in questions(12, seed=1)]
    ours, prompts = perdure.load("run").predict(asked), [f"{question}\nAnswer:" for question in asked]
    assert any(ours)

    perdure_says(capsys, "export", "run", "--merged", "--out", "merged")
    assert "GenerationConfig.from_pretrained" in perdure_says(capsys, "export", "run", "--out", "adapter")
    kind, decoding = "Seq2SeqLM" if name == "t5" else "CausalLM", hf.GenerationConfig.from_pretrained("adapter")
    assert decoding.eos_token_id == [1, 24]
    for folder, model in (
        ("merged", getattr(hf, f"AutoModelFor{kind}").from_pretrained("merged")),
        ("adapter", getattr(peft, f"AutoPeftModelFor{kind}").from_pretrained("adapter", generation_config=decoding)),
    ):
        tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        written = model.generate(**inputs)[:, 0 if name == "t5" else inputs["input_ids"].shape[1] :]
        assert tokenizer.batch_decode(written.masked_fill(written == 24, 1), skip_special_tokens=True) == ours
    if name == "llama":
        piped = hf.pipeline("text-generation", "merged")(
            prompts, return_full_text=False, clean_up_tokenization_spaces=False
        )
        end = tokenizer.convert_ids_to_tokens(24)
        assert [row[0]["generated_text"].removesuffix(end).strip() for row in piped] == ours


@pytest.mark.parametrize("base", ["model.dtype=bfloat16", "model.quantize=int8"])
def test_a_merged_model_keeps_a_small_update_to_a_coarse_base(base, on_text, tiny, capsys):
    if "int8" in base:
        pytest.importorskip("bitsandbytes")
    settings = [f"model.name={tiny('llama')}", "model.dtype=bfloat16", base, "optimizer.lr=1e-4", "benchmark.n_tasks=1"]
    perdure.run([*on_text, *BRIEF, *settings, "benchmark.max_test_rows=4", "out=run"])
    perdure_says(capsys, "export", "run", "--merged", "--out", "merged")
    merged = hf.AutoModelForCausalLM.from_pretrained("merged")
    for path, layer in lora_layers(perdure.load("run").backbone).items():
        kept, update = merged.get_submodule(path).weight.float() - layer.base.weight.float(), layer.delta_weight()
        assert (kept - update).norm() < 0.01 * update.norm()


def test_an_encoder_is_exported_as_a_feature_extractor_and_never_as_a_random_classifier(on_text, capsys):
    perdure.run([*on_text, *BRIEF, "out=run"])
    assert "feature extractor" in perdure_says(capsys, "export", "run", "--task", "animals", "--out", "one")
    assert [head["name"] for head in json.loads(Path("one/perdure.json").read_text())["heads"]] == ["animals"]
    assert "feature extractor" in perdure_says(capsys, "export", "run", "--out", "adapter")
    perdure_says(capsys, "export", "run", "--merged", "--out", "merged")
    inputs = hf.AutoTokenizer.from_pretrained("adapter")(["purr the whisker"], return_tensors="pt")
    ours = perdure.load("run").backbone(**inputs).last_hidden_state.detach()
    perdure_says(capsys, "merge", "adapter", "run/adapters/02-weather", "--method", "average", "--out", "mean")
    for folder in ("adapter", "mean"):
        theirs = peft.AutoPeftModelForFeatureExtraction.from_pretrained(folder)
        assert_close(theirs(**inputs).last_hidden_state.detach(), ours, 1e-4)
    with pytest.raises(ValueError, match="Expected target PEFT class"):
        peft.AutoPeftModelForSequenceClassification.from_pretrained("adapter")
    with pytest.raises(OSError, match="no file named"):
        hf.AutoModelForSequenceClassification.from_pretrained("adapter")
    with pytest.warns(UserWarning, match="zero-element"):
        assert hf.AutoModelForSequenceClassification.from_pretrained("merged")(**inputs).logits.numel() == 0

    Path("adapter/adapter_config.json").unlink()
    assert "scale is unknown" in perdure_says(capsys, "evaluate", "run", "--adapter", "adapter", status=2)


@pytest.mark.parametrize("pooling", ["mean", "native"])
def test_auto_peft_loads_an_adapter_for_images(pooling, tiny, image_tasks, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # or PEFT would ask the hub for a tokenizer
    settings = ["benchmark=files", f"benchmark.path={image_tasks}", f"model.name={tiny('vit')}", "optimizer.lr=1e-2"]
    perdure.run([*BRIEF, *settings, f"model.pooling={pooling}", "benchmark.n_tasks=1", "out=run"])
    perdure_says(capsys, "export", "run", "--out", "adapter")
    ours, pixels = perdure.load("run"), torch.randn(2, 3, 8, 8)
    labels = {"id2label": dict(enumerate(ours.labels()))} if pooling == "native" else {}
    theirs = peft.AutoPeftModel.from_pretrained("adapter", **labels)(pixel_values=pixels)[0]
    expected = ours(pixel_values=pixels) / ours.classifier().temperature if labels else ours.backbone(pixels)[0]
    assert_close(theirs.detach(), expected.detach(), 1e-4)


def test_out_may_be_a_link_or_the_working_folder(capsys, monkeypatch):
    perdure.run([*QUICK, "method=finetune", "train.steps_per_task=1", "out=run"])
    run = Path("run").absolute()
    for name, command in (("a", ["export", run]), ("b", ["merge", *run.glob("adapters/0*"), "--method", "average"])):
        for kind in ("empty", "working"):
            Path(f"{name}-{kind}").mkdir()
        for kind in ("empty", "absent"):
            Path(f"{name}-link-{kind}").symlink_to(f"{name}-{kind}")
            perdure_says(capsys, *command, "--out", f"{name}-link-{kind}")
            assert Path(f"{name}-link-{kind}").is_symlink() and read_adapter(Path(f"{name}-{kind}")).updates
        with monkeypatch.context() as inside:
            inside.chdir(f"{name}-working")
            perdure_says(capsys, *command, "--out", ".")
            assert read_adapter(Path()).updates and not list(Path().glob(".*"))


def test_an_adapter_for_another_model_on_the_hub_is_refused():
    adapter = StoredAdapter(Path("theirs"), {}, {}, {"base_model_name_or_path": "some/base"}, {})
    check_base(adapter, "mirror/Base")
    with pytest.raises(InputError, match="was trained on some/base, and this model is some/base-instruct"):
        check_base(adapter, "some/base-instruct")
