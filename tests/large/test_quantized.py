"""`model.quantize`, with bitsandbytes' real kernels on the CPU."""

import json
import sys

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import perdure
from perdure.lora import lora_layers
from perdure.models.hf.model import HuggingFace
from perdure.models.loading import quantized
from perdure.models.loading.quantized import QuantizedLinear
from perdure.models.network import DataShape
from support import assert_close, assert_same_run, checkpoint, interrupt, perdure_says

# From the QLoRA paper's appendix, to four places.
NF4 = [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0, 0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626]
NF4 += [0.723, 1]
IDS = {"input_ids": torch.tensor([[5, 9, 14, 20]])}


def rounded(weight, kind):
    if kind == "int8":
        step = weight.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
        return (weight / step).round() * step
    levels, blocks = torch.tensor(NF4), []
    for block in weight.flatten().split(64):
        scale = block.abs().max().clamp_min(1e-30)
        blocks.append(scale * levels[(block[:, None] / scale - levels).abs().argmin(1)])
    return torch.cat(blocks).view_as(weight)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("shape", [(64, 8), (7, 45), (130, 3)])
def test_a_layer_computes_with_the_rounded_weight_and_does_not_keep_it(kind, shape, monkeypatch):
    monkeypatch.setattr(quantized, "_CHUNK", 128)
    torch.manual_seed(shape[0])
    layer, x, kept = nn.Linear(*shape), torch.randn(2, 5, shape[0], requires_grad=True), []
    layer.weight.data[0] = 0
    ours = QuantizedLinear(layer, kind, torch.float32, torch.device("cpu"))
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        found = ours(x)
    expected = F.linear(x, rounded(layer.weight.detach(), kind), layer.bias)
    assert_close(found, expected, 2e-4)
    gradients = [torch.autograd.grad(y.square().sum(), [x, layer.bias]) for y in (found, expected)]
    assert_close(list(gradients[0]), list(gradients[1]), 2e-3)
    assert not kept and ours.codes.nbytes <= (layer.weight.numel() + 64) / (2 if kind == "nf4" else 1)


def test_nf4_has_the_weights_that_transformers_own_four_bit_loading_has(tiny):
    import bitsandbytes

    settings = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = hf.AutoModelForCausalLM.from_pretrained(tiny("llama"), quantization_config=settings, device_map="cpu")
    ours = HuggingFace(str(tiny("llama")), quantize="nf4").build(DataShape("text")).backbone
    layers = {path: layer for path, layer in theirs.named_modules() if isinstance(layer, bitsandbytes.nn.Linear4bit)}
    assert layers.keys() == {path for path, layer in ours.named_modules() if isinstance(layer, QuantizedLinear)}
    for path, layer in layers.items():
        expected = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        assert_close(ours.get_submodule(path).weight, expected)


@pytest.mark.parametrize(("name", "kind"), [("llama", "nf4"), ("gpt2", "int8"), ("t5", "nf4"), ("bert", "nf4")])
def test_a_run_equals_one_on_the_rounded_weights_through_growth_resuming_and_export(name, kind, tiny, briefly, capsys):
    shape = DataShape("text")
    plain = HuggingFace(str(tiny(name)), quantize=kind).build(shape)
    quantized.unquantize(plain)
    plain.backbone.save_pretrained("rounded")
    plain.tokenizer.save_pretrained("rounded")
    more = ["growth=rank", "train.validate_every=1", "growth.min_delta=1e9", "growth.min_steps_left=1"]
    more += ["method.every=1", "optimizer=sgd", "optimizer.lr=0.05", "method.strength=1"]
    overrides = [*briefly(tiny(name)), *more, f"model.quantize={kind}"]
    run, expected = perdure.run([*overrides, "out=run"]), perdure.run([*briefly("rounded"), *more])
    assert_close(checkpoint("run")["weights"], checkpoint(expected["folder"])["weights"], 1e-5)
    assert run["growth"] and (run["matrix"], run["parameters"]) == (expected["matrix"], expected["parameters"])

    interrupt([*overrides, "out=stopped"], step=6)
    assert_same_run(perdure.resume("stopped")["folder"], "run")
    assert json.loads(perdure_says(capsys, "evaluate", "run", "--json"))["scores"] == run["matrix"][-1]
    loader = {"bert": hf.AutoModel, "t5": hf.AutoModelForSeq2SeqLM}.get(name, hf.AutoModelForCausalLM)
    inputs = IDS | ({"decoder_input_ids": IDS["input_ids"]} if name == "t5" else {})
    scored = perdure.load("run").backbone(**inputs)[0]
    perdure_says(capsys, "export", "run", "--merged", "--out", "merged")
    perdure_says(capsys, "export", "run", "--out", "adapter")
    assert_close(loader.from_pretrained("merged")(**inputs)[0], scored, 1e-4)
    assert_close(
        peft.PeftModel.from_pretrained(loader.from_pretrained("rounded"), "adapter")(**inputs)[0], scored, 1e-4
    )


def test_a_model_that_reads_a_weight_without_calling_its_layer_is_served_in_bfloat16_too(stored_in, briefly):
    folder = perdure.run([*briefly(stored_in("mamba")), "model.quantize=nf4", "model.dtype=auto"])["folder"]
    model = perdure.load(folder)
    assert isinstance(model.backbone.backbone.layers[0].mixer.dt_proj, QuantizedLinear)
    layer = next(iter(lora_layers(model).values()))
    assert layer.lora_B.dtype == torch.float32 and layer.lora_B.any()
    with pytest.raises(perdure.InputError, match="cannot be folded into a quantised weight"):
        layer.merge()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["growth=depth"], "cannot work with growth=depth"),
        (["adapter=none", "method=finetune"], "needs a frozen base, but with adapter=none"),
        (["trainer.precision=bf16-true"], "Set model.dtype=bfloat16"),
        (["trainer.devices=2", "trainer.strategy=fsdp"], "cannot work with trainer.strategy=fsdp"),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, message, tiny, briefly, capsys):
    said = perdure_says(capsys, "plan", *briefly(tiny("llama")), "model.quantize=nf4", *settings, status=2)
    assert "model.quantize=nf4" in said and message in said


def test_experts_that_are_not_quantised_and_a_missing_library_are_named(tiny, briefly, capsys, monkeypatch):
    plan = json.loads(perdure_says(capsys, "plan", "--json", *briefly(tiny("mixtral")), "model.quantize=nf4"))
    assert any("covers only 18%" in warning for warning in plan["warnings"])
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert "'quantize' extra" in perdure_says(capsys, "run", *briefly(tiny("llama")), "model.quantize=int8", status=2)
