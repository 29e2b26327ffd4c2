"""Adapters out to PEFT and transformers, and back in."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
import yaml
from safetensors.torch import load_file, save_file

import perdure
from perdure import InputError
from perdure.lora import lora_layers
from perdure.lora.peft_reader import attach, read_adapter
from perdure.system import warning_log
from support import QUICK, assert_close, perdure_says, result

CLASSES = {"bert": hf.AutoModel, "t5": hf.AutoModelForSeq2SeqLM} | dict.fromkeys(
    ["llama", "gpt2", "mamba"], hf.AutoModelForCausalLM
)
TARGETS = {"bert": ["query", "value"], "t5": ["q", "v"], "llama": ["q_proj", "v_proj"], "gpt2": ["c_attn", "c_fc"]}
TARGETS["mamba"] = ["in_proj", "x_proj"]
TOKENS = torch.tensor([[5, 9, 14, 7, 20], [11, 6, 6, 22, 8]])
GROW_ONCE = [
    "growth=rank",
    "train.validate_every=2",
    "growth.min_delta=1e9",
    "growth.patience=1",
    "growth.max_events=1",
]


def logits(model, name):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, **({"decoder_input_ids": TOKENS} if name == "t5" else {}))[0]


@pytest.mark.parametrize("name", CLASSES)
def test_an_exported_adapter_and_a_merged_model_give_the_same_logits(name, tiny, on_text, capsys):
    outcome = perdure.run([*on_text, f"model.name='{tiny(name)}'", *GROW_ONCE, "adapter.rslora=true", "out=run"])
    assert outcome["growth"]
    ours, base = logits(perdure.load("run").backbone, name), CLASSES[name].from_pretrained(tiny(name))
    assert (logits(base, name) - ours).abs().max() > 0.01
    perdure_says(capsys, "export", "run", "--out", "adapter")
    assert_close(logits(peft.PeftModel.from_pretrained(base, "adapter"), name), ours, 1e-5)
    perdure_says(capsys, "export", "run", "--out", "merged", "--merged")
    merged, loading = CLASSES[name].from_pretrained("merged", output_loading_info=True)
    assert not loading["missing_keys"]
    assert_close(logits(merged, name), ours, 1e-4)
    assert (
        hf.AutoTokenizer.from_pretrained("merged")("purr")["input_ids"]
        == perdure.load("run").tokenizer("purr")["input_ids"]
    )
    for source in ("run/adapters/02-weather", "adapter"):
        scores = json.loads(perdure_says(capsys, "evaluate", "run", "--adapter", source, "--json"))
        assert (scores["scores"], scores["validation"]["scores"]) == (
            outcome["matrix"][1],
            outcome["validation"]["matrix"][1],
        )


def made_by_peft(name, folder, model_class=None, **settings):
    torch.manual_seed(0)
    first, second = TARGETS[name]
    patterns = {"rank_pattern": {first: 2}, "alpha_pattern": {rf".*\.1\..*{second}": 1}}
    config = peft.LoraConfig(
        r=4, lora_alpha=3, target_modules=TARGETS[name], fan_in_fan_out=name == "gpt2", **patterns, **settings
    )
    model = peft.get_peft_model((model_class or CLASSES[name]).from_pretrained(folder), config)
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            parameter.data.normal_(0, 0.1)
    model.save_pretrained("theirs")
    return model


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize("name", CLASSES)
def test_a_peft_adapter_gives_the_same_logits_here(name, rslora, tiny, on_text):
    theirs = made_by_peft(name, tiny(name), use_rslora=rslora)
    still = ["optimizer.lr=1e-30", "train.steps_per_task=1", "benchmark.n_tasks=1", "benchmark.max_test_rows=2"]
    perdure.run([*on_text, f"model.name='{tiny(name)}'", "adapter.init=theirs", *still, "out=run"])
    shutil.rmtree("theirs")
    model = perdure.load("run")
    assert {layer.rank for layer in lora_layers(model).values()} == {2, 4}
    assert_close(logits(model.backbone, name), logits(theirs, name), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "spelling", ["base_model.model.{}.lora_{}.weight", "{}.lora_{}.default.weight", "{}.lora_{}", "{}.{}"]
)
def test_other_spellings_and_precisions(spelling, dtype):
    a, b = torch.randn(2, 3).to(dtype), torch.randn(4, 2).to(dtype)
    save_file({spelling.format("fc", "A"): a, spelling.format("fc", "B"): b}, "bare.safetensors")
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(3, 4)})
    attach(model, read_adapter(Path("bare.safetensors"), fallback_alpha=6))
    assert_close(model["fc"].delta_weight().detach(), 3 * b.float() @ a.float(), 1e-5)


def test_an_adapter_made_on_a_classifier_fits_the_bare_encoder(tiny, on_text, capsys, caplog):
    theirs = made_by_peft("bert", tiny("bert"), hf.AutoModelForSequenceClassification, task_type="SEQ_CLS")
    ours = hf.AutoModel.from_pretrained(tiny("bert"))
    assert sorted(attach(ours, read_adapter(Path("theirs")))) == ["classifier.bias", "classifier.weight"]
    assert_close(logits(ours, "bert"), logits(theirs.base_model.model.bert, "bert"), 1e-5)
    outcome = perdure.run([*on_text, "out=run"])
    assert (
        json.loads(perdure_says(capsys, "evaluate", "run", "--adapter", "theirs", "--json"))["scores"]
        != outcome["matrix"][1]
    )
    assert "the heads are the run's own" in caplog.text


def edit_config(**fields):
    path = Path("theirs/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_tensors(change):
    path = "theirs/adapter_model.safetensors"
    save_file(change({key: tensor.clone() for key, tensor in load_file(path).items()}), path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        *[
            (lambda f=f: edit_config(**{f: True}), f)
            for f in ("use_dora", "lora_bias", "layer_replication", "a_new_trick")
        ],
        (lambda: edit_config(init_lora_weights="pissa"), "init_lora_weights=pissa"),
        (lambda: edit_config(bias="all"), "bias=all"),
        (lambda: edit_config(peft_type="IA3"), "peft_type=IA3"),
        (lambda: edit_config(r=5), "has rank 4, but adapter_config.json says 5"),
        (lambda: edit_tensors(lambda t: {k: v * torch.nan for k, v in t.items()}), "not finite"),
        (lambda: edit_tensors(lambda t: {k: v for k, v in t.items() if "lora_B" not in k}), "needs both A"),
        (lambda: edit_tensors(lambda t: {k: v[:9] for k, v in t.items()}), "made for another model"),
        (lambda: edit_tensors(lambda t: {k.replace("layer.1", "layer.7"): v for k, v in t.items()}), "layer.7"),
        (lambda: edit_tensors(lambda t: t | {"embeddings.LayerNorm.bias": torch.ones(32)}), "also replaces"),
        (lambda: Path("theirs/adapter_model.safetensors").write_bytes(b"cut"), "damaged"),
        (lambda: Path("theirs/adapter_model.safetensors").rename("theirs/adapter_model.bin"), "never opened"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(tiny, damage, message):
    made_by_peft("bert", tiny("bert"))
    edit_config(alpha_pattern={})
    damage()
    with pytest.raises(InputError, match=message):
        attach(hf.AutoModel.from_pretrained(tiny("bert")), read_adapter(Path("theirs")))


@pytest.mark.parametrize(
    ("name", "scenario"),
    [("bert", "task"), ("bert", "class"), ("roberta", "task"), ("llama", "task"), ("gpt2", "task")],
)
@pytest.mark.sampled(2)
def test_a_native_classifier_loads_in_transformers_with_its_labels(name, scenario, tiny, on_text, capsys):
    perdure.run(
        [*on_text, f"model.name='{tiny(name)}'", "model.pooling=native", f"benchmark.scenario={scenario}", "out=run"]
    )
    ours = perdure.load("run")
    with warning_log.collected() as warnings:
        perdure_says(capsys, "export", "run", "--out", "adapter", "--task", "animals")
    warned = "Load this one with PeftModel" in "".join(warnings)
    perdure_says(capsys, "export", "run", "--out", "merged", "--task", "animals", "--merged")
    inputs = hf.AutoTokenizer.from_pretrained("adapter")(
        ["purr the whisker", "bark"], padding=True, return_tensors="pt"
    )
    expected = ours(task="animals", **inputs).detach() / ours.classifier("animals").temperature
    classifier = hf.AutoModelForSequenceClassification
    config = hf.AutoConfig.from_pretrained("adapter/classifier")
    base = classifier.from_pretrained(tiny(name), config=config)
    at_once = classifier.from_pretrained("adapter", config=config).eval()
    tolerance = max(1e-4, 1e-6 * float(expected.abs().max()))  # a discriminant's logits are in the hundreds
    assert torch.allclose(at_once(**inputs).logits, expected, rtol=0, atol=tolerance) != warned
    assert list(at_once.config.id2label.values()) == ours.labels("animals")
    auto = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        "adapter", id2label=config.id2label, pad_token_id=config.pad_token_id
    )
    for model in (classifier.from_pretrained("merged"), auto, peft.PeftModel.from_pretrained(base, "adapter")):
        assert_close(model.eval()(**inputs).logits.detach(), expected, tolerance)
        assert list(model.config.id2label.values()) == ours.labels("animals")
    assert ours.labels("animals") == ["bird", "cat", "dog"] + ["rain", "sun"] * (scenario == "class")
    scores = json.loads(perdure_says(capsys, "evaluate", "run", "--adapter", "adapter", "--json"))["scores"]
    assert scores == [result("run")["matrix"][1][0], result("run")["matrix"][1][1] if scenario == "class" else None]


def test_predict_and_evaluate_on_a_moved_run_whose_data_is_gone(on_text, text_tasks, capsys):
    shutil.copytree(text_tasks, "data")
    outcome = perdure.run([*on_text, "benchmark.path=data", "out=first"])
    shutil.move("first", "run")
    shutil.move("data", "elsewhere")
    file = Path("elsewhere/animals/test.jsonl")
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    Path("rows.csv").write_text("id;Text\n" + "".join(f"1;{row['text']}\n" for row in rows))
    Path("rows.txt").write_text("\r\n".join(row["text"] for row in rows))
    outputs = {
        perdure_says(capsys, "predict", "run", name, "--task", "animals") for name in (file, "rows.csv", "rows.txt")
    }
    (lines,) = (output.splitlines() for output in outputs)
    right = sum(json.loads(line)["prediction"] == row["label"] for line, row in zip(lines, rows, strict=True))
    assert right / 31 == outcome["matrix"][1][0]
    assert "name one with --task: animals, weather" in perdure_says(capsys, "predict", "run", file, status=2)
    assert "Did you mean 'animals'" in perdure_says(capsys, "predict", "run", file, "--task", "animal", status=2)

    assert "is not a folder" in perdure_says(capsys, "evaluate", "run", status=2)
    table = perdure_says(capsys, "evaluate", "run", "benchmark.path=elsewhere", "--after", "animals")
    assert f"{outcome['matrix'][0][0]:.3f}" in table
    assert "weather" not in table
    file.write_text(file.read_text().replace("purr", "meow"))
    assert "'animals' has changed" in perdure_says(capsys, "evaluate", "run", "benchmark.path=elsewhere", status=2)


@pytest.mark.parametrize("settings", [[], ["adapter=none", "growth=none"], ["trainer.precision=bf16-true"]])
def test_digits_load_evaluate_and_predict(settings, capsys):
    from perdure.benchmarks.digits import PermutedDigits

    outcome = perdure.run([*QUICK, *settings, "out=run"])
    assert json.loads(perdure_says(capsys, "evaluate", "run", "--json"))["scores"] == outcome["matrix"][1]
    plain = PermutedDigits().pretraining().test
    Path("rows.jsonl").write_text("".join(json.dumps({"x": row}) + "\n" for row in plain.x.tolist()))
    lines = perdure_says(capsys, "predict", "run", "rows.jsonl", "--task", "perm2").splitlines()
    right = sum(json.loads(line)["prediction"] == str(int(y)) for line, y in zip(lines, plain.targets, strict=True))
    assert right / 497 == outcome["matrix"][1][1]
    with pytest.raises(InputError, match="reads 64 values a row, and these rows have 3"):
        perdure.load("run").predict([[1, 2, 3]], "perm1")


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        (["adapter=none"], [], "Add --merged"),
        (["adapter.targets=out_proj"], [], "PEFT cannot apply LoRA"),
        (["adapter.targets=lm_head"], ["--merged"], "shares its weight"),
        ([], ["--after", "wether"], "Did you mean 'weather'"),
        ([], ["--out", "run"], "in use"),
    ],
)
def test_an_export_that_would_be_wrong_is_refused_and_writes_nothing(settings, flags, message, tiny, on_text, capsys):
    perdure.run([*on_text, f"model.name='{tiny('mamba')}'", "train.steps_per_task=1", *settings, "out=run"])
    assert message in perdure_says(capsys, "export", "run", "--out", "out", *flags, status=2)
    assert [path.name for path in Path().iterdir()] == ["run"]


@pytest.mark.parametrize("change", [{"method": {"_target_": "theirs.Method"}}, {"model": {"trust_remote_code": True}}])
def test_someone_elses_run_runs_no_code_of_theirs(change, capsys, monkeypatch):
    perdure.run([*QUICK, "method=finetune", "train.steps_per_task=1", "out=run"])
    code = "open('ran', 'w').close()\nfrom perdure.methods.finetune import FineTune as Method\n"
    Path("theirs.py").write_text(code)
    monkeypatch.syspath_prepend(".")
    Path("run/config.yaml").write_text(yaml.safe_dump(yaml.safe_load(Path("run/config.yaml").read_text()) | change))
    for command in (["evaluate", "run"], ["predict", "run", "x"], ["export", "run", "--out", "out"], ["resume", "run"]):
        assert "add --trust" in perdure_says(capsys, *command, status=2)
    with pytest.raises(InputError, match="--trust"):
        perdure.load("run")
    assert not Path("ran").exists()
    if "method" in change:
        perdure_says(capsys, "evaluate", "run", "--trust")
        assert Path("ran").exists()
