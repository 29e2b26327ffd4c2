"""`model.dtype`, and weights that go from their file to their device one at a time."""

import json
import re
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as hf

import perdure
from perdure.distributed.hardware import Hardware
from perdure.models.hf.model import HuggingFace
from perdure.models.loading import weight_files
from perdure.models.loading.fingerprint import fingerprint
from perdure.models.network import DataShape, Placement
from support import assert_close, assert_same_run, checkpoint, interrupt, perdure_says
from tiny_models import ENCODERS, VISION, WRITERS

ELSEWHERE = Placement(torch.device("cpu", 1))  # not the default, so it is treated as a GPU would be
TEXT = DataShape("text")


def tensors_of(network):
    return dict(network.backbone.named_parameters()) | dict(network.backbone.named_buffers())


@pytest.mark.parametrize("name", [*ENCODERS, *WRITERS, *VISION])
def test_converting_tensor_by_tensor_gives_what_transformers_loads(name, stored_in):
    model, shape = HuggingFace(str(stored_in(name))), DataShape("images" if name in VISION else "text")
    built = []
    for placement in (Placement(), ELSEWHERE):
        torch.manual_seed(0)
        built.append(model.build(shape, placement))
    assert_close(tensors_of(built[1]), tensors_of(built[0]))
    assert fingerprint(built[1].backbone) == fingerprint(built[0].backbone) and built[1].base_dtype == torch.float32


@pytest.mark.parametrize("saved", [torch.float32, torch.bfloat16, torch.float16])
def test_the_fingerprint_is_that_of_the_file_and_transformers_converts_nothing(saved, stored_in, monkeypatch, warnings):
    folder, asked, fetch = str(stored_in("gpt2", saved)), [], HuggingFace._fetch
    expected = fingerprint(HuggingFace(folder).build(TEXT).backbone)
    monkeypatch.setattr(
        HuggingFace, "_fetch", lambda *args, **options: asked.append(options) or fetch(*args, **options)
    )
    for settings in ({"dtype": "auto"}, {"dtype": "bfloat16"}, {"quantize": "nf4"}):
        network = HuggingFace(folder, **settings).build(TEXT)
        assert fingerprint(network.backbone) == expected
        is_float32 = "quantize" in settings or (settings["dtype"], saved) == ("auto", torch.float32)
        assert network.backbone.lm_head.weight.dtype == (torch.float32 if is_float32 else torch.bfloat16)
        assert network.backbone.lm_head.weight is network.backbone.transformer.wte.weight
    assert [(one["dtype"], one["use_kernels"]) for one in asked if one] == [(saved, False)] * 3
    assert ("float16, in which gradients underflow" in warnings()) == (saved == torch.float16)


def test_a_file_of_several_dtypes_or_in_shards_is_read_whole(tiny, tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(tiny("llama"), dtype=torch.bfloat16)
    hf.AutoTokenizer.from_pretrained(tiny("llama")).save_pretrained("model")
    model.save_pretrained("model", max_shard_size="20KB")
    assert len(list(Path("model").glob("*.safetensors"))) > 1 and weight_files.stored_dtype("model") == torch.bfloat16
    model.model.norm.weight.data = precise = torch.rand(32)
    model.save_pretrained("model", max_shard_size="20KB")
    assert weight_files.stored_dtype("model") is None
    assert torch.equal(HuggingFace("model").build(TEXT, ELSEWHERE).backbone.model.norm.weight, precise)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what is mapped")
def test_only_the_pages_of_a_mapped_file_are_given_back():
    def resident():
        return int(re.search(r"weights.safetensors.*?Rss:\s*(\d+)", Path("/proc/self/smaps").read_text(), re.S)[1])

    in_memory = torch.ones(2**21)
    safetensors.torch.save_file({"ones": in_memory}, "weights.safetensors")
    mapped, files = safetensors.torch.load_file("weights.safetensors")["ones"], weight_files.MappedFiles()
    assert mapped.sum() == 2**21 and resident() >= 8192
    files.release(mapped)
    files.release(in_memory)
    assert resident() < 100 and mapped.sum() == in_memory.sum() == 2**21


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_bfloat16_base_trains_in_float32_resumes_and_exports(name, stored_in, briefly, capsys):
    overrides = [*briefly(stored_in(name)), "method.every=1", "method.labels=observed", "optimizer=sgd"]
    overrides += ["optimizer.lr=0.05", "method.strength=1"]
    exact, run = perdure.run(overrides), perdure.run([*overrides, "model.dtype=auto", "out=run"])
    assert (
        run["environment"]["precision"] == "bf16-mixed" and run["environment"]["base"] == exact["environment"]["base"]
    )
    stored, expected = checkpoint("run"), checkpoint(exact["folder"])["weights"]
    kept = [*stored["weights"].values(), *stored["method"]["terms"][0]["fisher"].values()]
    kept += [moment for own in stored["moments"].values() for moment in own.values()]
    assert {tensor.dtype for tensor in kept} == {torch.float32}
    for key in (key for key in expected if key.endswith("lora_B")):
        assert 0 < (stored["weights"][key] - expected[key]).norm() < 0.2 * expected[key].norm()

    interrupt([*overrides, "model.dtype=auto", "out=stopped"], step=6)
    assert_same_run(perdure.resume("stopped")["folder"], "run")
    assert json.loads(perdure_says(capsys, "evaluate", "run", "--json"))["scores"] == run["matrix"][-1]
    inputs = {"input_ids": torch.tensor([[5, 9, 14, 20]])}
    logits = perdure.load("run")(task="weather", **inputs)
    perdure_says(capsys, "export", "run", "--merged", "--out", "merged")
    assert weight_files.stored_dtype("merged") == torch.float32  # which keeps all of the update
    if name == "llama":
        merged = hf.AutoModelForCausalLM.from_pretrained("merged")(**inputs).logits
        torch.testing.assert_close(merged, logits.float(), atol=0.15, rtol=0)


@pytest.mark.parametrize("name", ["resnet", "vit"])
def test_a_vision_model_learns_in_bfloat16(name, tiny, image_tasks):
    data = ["benchmark=files", f"benchmark.path={image_tasks}", "benchmark.n_tasks=1", f"model.name={tiny(name)}"]
    assert perdure.run([*data, "model.dtype=bfloat16", "head=lda", "train.epochs=1"])["metrics"]["average"] > 0.9


def test_a_block_that_grows_on_a_bfloat16_base_trains_in_float32(stored_in, briefly, capsys):
    grows = ["growth=depth", "train.validate_every=1", "growth.min_delta=1e9", "growth.min_steps_left=1"]
    grows.append("growth.trial=false")
    run = perdure.run([*briefly(stored_in("llama")), "model.dtype=auto", *grows, "growth.max_events=1", "out=run"])
    assert run["growth"][0]["output_change"] == 0
    assert checkpoint("run")["weights"]["backbone.model.layers.2.mlp.down_proj.weight"].dtype == torch.float32
    assert json.loads(perdure_says(capsys, "evaluate", "run", "--json"))["scores"] == run["matrix"][-1]


def test_a_base_that_trains_cannot_be_bfloat16(tiny, briefly):
    with pytest.raises(perdure.InputError, match=r"model.dtype is that of a frozen base"):
        perdure.run([*briefly(tiny("llama")), "model.dtype=bfloat16", "adapter=none", "method=finetune"])


@pytest.mark.parametrize("started", [False, True])
def test_the_workspace_of_cublas_is_fixed_when_the_settings_are_read(started, monkeypatch, warnings):
    monkeypatch.setattr("os.environ", environment := {})
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: started)
    Hardware(deterministic=False)
    assert not environment
    Hardware()
    assert environment == {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    assert ("CUDA was started before perdure" in warnings()) == started
