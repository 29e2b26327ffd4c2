"""Tiny random models of the common architectures, from training to PEFT. Each agrees throughout, or is refused."""

import json
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import perdure
from perdure.data.rows import Batch
from perdure.fisher import statistics
from perdure.fisher.signals import Likelihoods
from perdure.preflight import memory_estimate
from support import perdure_says
from tiny_models import ENCODERS, VISION, VOCABULARY, WRITERS, save

QUICK = ["benchmark=files", "train.steps_per_task=3", "train.batch_size=4", "method.every=1", "optimizer.lr=1e-2"]
QUICK += ["benchmark.max_train_rows=8", "benchmark.max_test_rows=6"]
WITHOUT_ATTENTION = ("resnet", "convnext")


@pytest.fixture
def run(tiny, text_tasks, image_tasks):
    def make(name, *more, images=None, model=None):
        data = image_tasks if (name in VISION if images is None else images) else text_tasks
        return perdure.run([*QUICK, f"benchmark.path={data}", f"model.name={model or tiny(name)}", "out=run", *more])

    return make


def inputs_for(name, folder):
    if name in VISION:
        images = [Image.effect_noise((8, 8), 60).convert("RGB") for _ in range(3)]
        return dict(AutoImageProcessor.from_pretrained(folder)(images=images, return_tensors="pt"))
    ids = torch.tensor([[5, 9, 14, 20], [25, 6, 7, 11]])
    return {"input_ids": ids} | ({"decoder_input_ids": ids} if name in ("t5", "t5gemma", "bart") else {})


def outputs(model, name, inputs):
    with torch.no_grad():
        found = (model.vision_model if name in ("clip", "siglip") else model)(**inputs)
    return found.logits if name in WRITERS else found.last_hidden_state


@pytest.mark.parametrize(
    ("name", "more"), [*((name, []) for name in (*ENCODERS, *WRITERS, *VISION)), ("resnet", ["adapter=none"])]
)
@pytest.mark.sampled(2)
def test_from_training_to_peft(name, more, run, tiny, capsys):
    found = run(name, *(["model.image_size=16"] if name in WITHOUT_ATTENTION else []), *more)
    assert not [warning for warning in found["warnings"] if "Fisher" in warning or "zero" in warning]
    fisher = safetensors.torch.load_file(next(Path("run/adapters").glob("02-*/fisher.safetensors")))
    assert any(key.startswith("backbone.") and value.any() for key, value in fisher.items())
    scores = json.loads(perdure_says(capsys, "evaluate", "run", "--json"))
    assert (scores["scores"], scores["validation"]["scores"]) == (
        found["matrix"][-1],
        found["validation"]["matrix"][-1],
    )

    writes = hf.AutoModelForSeq2SeqLM if hf.AutoConfig.from_pretrained(tiny(name)).is_encoder_decoder else None
    loader = (writes or hf.AutoModelForCausalLM) if name in WRITERS else hf.AutoModel
    inputs, base = inputs_for(name, tiny(name)), loader.from_pretrained(tiny(name))
    ours = outputs(perdure.load("run").backbone, name, inputs)
    assert not torch.allclose(ours, outputs(base, name, inputs), atol=1e-4)
    perdure_says(capsys, "export", "run", "--merged", "--out", "merged")
    torch.testing.assert_close(outputs(loader.from_pretrained("merged"), name, inputs), ours, atol=2e-4, rtol=1e-3)
    if not more:
        perdure_says(capsys, "export", "run", "--out", "adapter")
        theirs = peft.PeftModel.from_pretrained(base, "adapter")
        torch.testing.assert_close(outputs(theirs, name, inputs), ours, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["clip", "siglip", "swin", "mobilevit"])
@pytest.mark.sampled(2)
def test_native_pooling_exports_a_classifier_that_agrees(name, run, tiny, capsys):
    run(name, "model.pooling=native")
    perdure_says(capsys, "export", "run", "--merged", "--task", "b", "--out", "merged")
    inputs = inputs_for(name, tiny(name))
    theirs = hf.AutoModelForImageClassification.from_pretrained("merged")(**inputs).logits
    ours = perdure.load("run")
    calibrated = ours(task="b", **inputs) / ours.classifier("b").temperature
    torch.testing.assert_close(theirs, calibrated, atol=2e-4, rtol=1e-3)


def test_clip_reads_text_with_its_other_tower(run):
    run("clip", images=False)
    assert all("text_model" in key for key in safetensors.torch.load_file(next(Path().glob("run/*/02*/adapter_m*"))))


@pytest.mark.parametrize("name", ["deberta-v2", "swin", "xlnet", "bert"])
def test_the_fisher_is_the_sum_of_each_examples_squared_gradient(name, run, tiny):
    run(name, "method.space=factors", *["adapter.targets=[layer_1]"] * (name == "xlnet"))
    model = perdure.load("run")
    view, network = model.view(model.tasks[0]), model.network
    # As many tokens as examples, so that a layer with time on its first axis could pass for an ordinary one.
    mask = torch.tensor([[1, 1, 1], [1, 1, 0], [1, 0, 0]])
    inputs = {"input_ids": torch.randint(5, 30, (3, 3)) * mask, "attention_mask": mask}
    batch = Batch(inputs_for(name, tiny(name)) if name in VISION else inputs, torch.tensor([0, 1, 0]), 3)
    sums = {}
    for part in model.scorer.fisher_batches(view, batch):
        found = statistics.measure(network, lambda part=part: model.scorer.likelihoods(view, part, False), "factors")
        sums = statistics.add_statistics(sums, found)
    assert len(model.scorer.fisher_batches(view, batch)) == (1 if name == "bert" else 3)
    values = model.scorer.likelihoods(view, batch, False).values
    for key, parameter in network.backbone.named_parameters("backbone"):
        if parameter.requires_grad:
            expected = sum(torch.autograd.grad(value, parameter, retain_graph=True)[0].square() for value in values)
            torch.testing.assert_close(sums[f"{key}/diagonal"], expected, rtol=2e-3, atol=1e-7)


def test_a_layer_whose_rows_are_not_examples_is_named_in_someone_elses_module():
    layer = torch.nn.Linear(2, 1)
    with pytest.raises(perdure.RunError, match="batches of one example"):
        statistics.measure(layer, lambda: Likelihoods(layer(torch.ones(6, 2)).view(2, 3).sum(1)), "factors")


def test_a_bidirectional_model_is_never_asked_to_write(run, tiny, corpus):
    found = run("bidirectional-gemma3")
    assert "is not causal" in found["warnings"][0] and perdure.load("run").labels("weather") == ["rain", "sun"]
    for more in (["model.head=lm"], [f"benchmark.path={corpus}"]):
        with pytest.raises(perdure.InputError, match="is not causal"):
            run("bidirectional-gemma3", *more, "out=refused")
    assert not Path("refused").exists()


def test_a_model_that_needs_other_inputs_is_refused(run, monkeypatch):
    monkeypatch.setattr("perdure.preflight.plan.estimate", memory_estimate.estimate)  # which may fail on it first
    with pytest.raises(perdure.InputError, match=r"cannot be run on images.*spatial_shapes"):
        run("siglip2", images=True)
    assert not Path("run").exists()


def test_a_model_that_masks_at_random_says_so(run):
    assert "random numbers even in evaluation mode" in run("vit_mae", images=True)["warnings"][0]


def test_named_targets_leave_out_a_tower_that_text_never_reaches(run):
    assert "text never reaches" in run("gemma3", "adapter.targets=[q_proj]")["warnings"][0]


def with_tokenizer(name, change):
    tokenizer = hf.AutoTokenizer.from_pretrained(save(name, Path("model").absolute()))
    change(tokenizer)
    tokenizer.save_pretrained("model")
    return Path("model").absolute()


def test_a_response_ends_as_the_chat_template_ends_a_turn(run, capsys):
    turns = (
        "{% for m in messages %}<user> {{ m.content }} <bot>\n{% endfor %}{% if add_generation_prompt %}:{% endif %}"
    )
    model = with_tokenizer("llama", lambda tokenizer: setattr(tokenizer, "chat_template", turns))
    run("llama", "train.steps_per_task=40", "benchmark.n_tasks=1", "adapter=none", model=model)
    perdure_says(capsys, "export", "run", "--merged", "--out", "merged")
    tokenizer, merged = hf.AutoTokenizer.from_pretrained("merged"), hf.AutoModelForCausalLM.from_pretrained("merged")
    template = perdure.load("run").view(None).task.kind
    prompt = template.template.format(text="bark fetch leash", **template.constants)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    written = merged.generate(**inputs, max_new_tokens=9)[0, inputs["input_ids"].shape[1] :].tolist()
    assert len(written) == 2 and written[1] == VOCABULARY.index("<bot>")


@pytest.mark.parametrize("more", [[], ["model.head=linear"], ["model.pooling=native"]], ids=str)
def test_a_pad_token_without_an_embedding(more, run):
    model = with_tokenizer("gpt2", lambda tokenizer: tokenizer.add_special_tokens({"pad_token": "[PAD]"}))
    assert run("gpt2", *more, model=model)["matrix"] == run("gpt2", *more, "out=plain")["matrix"]
    loaded = perdure.load("run")
    loaded(task="animals", **loaded.tokenizer(["bark", "a bark"], padding=True, return_tensors="pt"))


def test_an_added_token_that_the_rows_use_is_refused(run):
    model = with_tokenizer("llama", lambda tokenizer: tokenizer.add_tokens(["ar"]))
    with pytest.raises(perdure.InputError, match=r"'ar' was added.*resize_token_embeddings"):
        run("llama", model=model)
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["t5gemma", "bart", "t5"])
def test_a_decoder_starts_as_it_does_in_transformers(name, run):
    run(name)
    network, prompt, response = perdure.load("run").network, torch.tensor([[7, 8, 9]]), torch.tensor([[12, 13, 1]])
    masks = dict.fromkeys(("attention_mask", "response_mask"), torch.ones_like(prompt))
    ours = network.features({"input_ids": prompt, "response_ids": response, **masks})
    torch.testing.assert_close(ours, network.backbone(input_ids=prompt, labels=response).logits)


def test_a_model_that_needs_another_library_keeps_the_install_command(run):
    Path("timm").mkdir()
    Path("timm/config.json").write_text(json.dumps({"model_type": "timm_wrapper", "architecture": "resnet18"}))
    with pytest.raises(perdure.InputError, match=r"pip install 'perdure\[timm\]'"):
        run("timm", images=True, model=Path("timm").absolute())
