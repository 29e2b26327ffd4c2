import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from perdure import InputError
from perdure.building import dry_run
from perdure.data.texts import TextRows
from perdure.fisher import statistics
from perdure.fisher.signals import Likelihoods
from perdure.lora import inject, lora_layers
from perdure.models.hf.model import HuggingFace
from perdure.models.network import DataShape
from perdure.tasks.kinds.generative import Generation
from support import assert_close

TEXT, RESPONSES = DataShape("text"), DataShape("text", outputs="responses")
ROWS = {
    "prompt": ["purr", "the very wet umbrella is of today", "a bark"],
    "response": ["a cat", "rain", "the dog is a dog"],
}
WRITERS = ["llama", "gpt2", "t5", "mamba"]
KIND = Generation(template="{prompt} Answer:", constants={"task": "t"})


def writer(tiny, name, targets=None, **settings):
    """A network with random LoRA updates, and ROWS encoded for it."""
    network = HuggingFace(str(tiny(name)), **settings).build(RESPONSES).eval()
    torch.manual_seed(0)
    for layer in inject(network.backbone, targets or network.default_targets(), rank=2).values():
        layer.set_B(0.1 * torch.randn_like(layer.lora_B))
    return network, KIND.encode(TextRows.of(ROWS), network)


def likelihoods(network, rows, indices):
    batch = rows.batch(np.array(indices))
    values = KIND.log_likelihoods(network(batch.inputs), batch.targets)
    return Likelihoods(values, partial(network.token_mask, inputs=batch.inputs))


@pytest.mark.parametrize("pooling", ["mean", "native"])
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("bert", ["key", "query", "value"]),
        ("gpt2", ["c_attn"]),
        ("llama", ["k_proj", "q_proj", "v_proj"]),
        ("t5", ["k", "q", "v"]),
        ("mamba", ["in_proj", "x_proj"]),
    ],
)
def test_features_do_not_depend_on_padding(tiny, name, targets, pooling):
    network = HuggingFace(str(tiny(name)), pooling, head="linear").build(TEXT).eval()
    rows = TextRows.of({"text": ROWS["prompt"]}).encode(network)
    together = network.features(rows.inputs(np.arange(3)))
    alone = torch.cat([network.features(rows.inputs(np.array([i]))) for i in range(3)])
    assert_close(together, alone, 1e-4)
    assert not torch.allclose(together[0], together[2])
    assert network.default_targets() == targets


def test_pairs_are_encoded_as_the_tokenizer_would_and_truncation_is_counted(tiny_bert):
    network = HuggingFace(str(tiny_bert), max_length=6).build(TEXT)
    columns = {"text": ["purr", "the very wet umbrella", "a bark"], "text_pair": ["meow", "is hot", "nest"]}
    rows = TextRows.of(columns).encode(network)
    expected = network.tokenizer(*columns.values(), padding=True, truncation=True, max_length=6, return_tensors="pt")
    torch.testing.assert_close(rows.inputs(np.arange(3)), dict(expected))
    assert rows.truncated_rows() == 1


@pytest.mark.parametrize("name", WRITERS)
def test_the_loss_is_transformers_own_on_the_response_alone(tiny, name):
    network, rows = writer(tiny, name)
    ours = -likelihoods(network, rows, [0, 1, 2]).values
    for row, (prompt, response) in enumerate(zip(*ROWS.values(), strict=True)):
        asked = network.tokenizer(f"{prompt} Answer:")["input_ids"]
        answer = network.tokenizer(f"{response} </s>", add_special_tokens=False)["input_ids"]
        tokens, labels = (asked, answer) if name == "t5" else (asked + answer, [-100] * len(asked) + answer)
        theirs = network.backbone(input_ids=torch.tensor([tokens]), labels=torch.tensor([labels])).loss
        assert ours[row].item() == pytest.approx(theirs.item() * len(answer), rel=1e-4)


@pytest.mark.parametrize("name", WRITERS)
def test_batched_generation_is_greedy_decoding_of_each_prompt_alone(tiny, name):
    network, rows = writer(tiny, name)
    network.backbone.generation_config.update(do_sample=True, repetition_penalty=5.0, min_length=30)
    expected = []
    for prompt in ROWS["prompt"]:
        asked, written = network.tokenizer(f"{prompt} Answer:")["input_ids"], []
        while len(written) < 6 and 1 not in written:
            inputs = (
                {"input_ids": asked, "decoder_input_ids": [0, *written]}
                if name == "t5"
                else {"input_ids": asked + written}
            )
            logits = network.backbone(**{key: torch.tensor([value]) for key, value in inputs.items()}).logits
            written.append(int(logits[0, -1].argmax()))
        expected.append(network.tokenizer.decode(written, skip_special_tokens=True))
    assert network.generate(rows.inputs(np.arange(3)), 6) == expected
    assert any(expected)


EVERY_PROJECTION = {
    "llama": ["*_proj", "lm_head"],
    "gpt2": ["c_attn", "c_proj", "c_fc"],
    "t5": ["q", "k", "v", "o", "wi", "wo"],
    "mamba": ["in_proj", "x_proj", "dt_proj", "out_proj"],
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("space", statistics.SPACES)
def test_every_adapted_layer_gets_a_fisher_that_ignores_padding(tiny, name, space):
    network, rows = writer(tiny, name, EVERY_PROJECTION[name])
    together, alone = statistics.measure(network, partial(likelihoods, network, rows, [0, 1, 2]), space), {}
    for row in range(3):
        alone = statistics.add_statistics(
            alone, statistics.measure(network, partial(likelihoods, network, rows, [row]), space)
        )
    assert together.keys() == alone.keys()
    for key, value in alone.items():
        assert value.abs().max() > 0, key
        assert (together[key] - value).abs().max() <= 1e-3 * value.abs().max(), key
    for path in lora_layers(network):
        assert any(key.startswith((f"{path}/", f"{path}.lora_")) for key in together), path


@pytest.mark.parametrize("training", [False, True])
def test_every_adapted_mamba_projection_changes_the_output(tiny, training):
    network, rows = writer(tiny, "mamba", EVERY_PROJECTION["mamba"])
    inputs = rows.inputs(np.arange(3))
    assert [path.rpartition(".")[2] for path in dry_run.inspect(network, inputs)] == ["dt_proj", "out_proj"] * 2
    network.train(training)
    for path, layer in lora_layers(network).items():
        before = network(inputs)
        layer.set_B(torch.randn_like(layer.lora_B))
        assert (network(inputs) - before).abs().max() > 1e-5, path


def test_a_weight_that_is_read_directly_gets_its_exact_fisher_when_all_weights_train(tiny):
    network = HuggingFace(str(tiny("mamba"))).build(RESPONSES).eval()
    rows = KIND.encode(TextRows.of(ROWS), network)
    measured = statistics.measure(network, partial(likelihoods, network, rows, [0, 1, 2]), "factors")
    for name, parameter in network.named_parameters():
        gradients = (
            torch.autograd.grad(likelihoods(network, rows, [row]).values.sum(), parameter)[0] for row in range(3)
        )
        expected = sum(gradient.square() for gradient in gradients)
        assert (measured[f"{name}/diagonal"] - expected).abs().max() <= 1e-3 * expected.max(), name


@pytest.mark.parametrize("name", WRITERS)
def test_gradient_checkpointing_saves_memory_in_the_fisher_pass_and_changes_nothing(tiny, name):
    outcomes = []
    for checkpointed in (False, True):
        network, rows = writer(tiny, name, gradient_checkpointing=checkpointed)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, kept=kept: kept.append(t.numel()) or t, lambda t: t):
            fisher = statistics.measure(network, partial(likelihoods, network, rows, [0, 1, 2]), "kronecker")
        torch.manual_seed(1)
        likelihoods(network.train(), rows, [0, 1, 2]).values.sum().backward()
        outcomes.append((fisher, {key: p.grad for key, p in network.named_parameters() if p.requires_grad}, sum(kept)))
    (fisher, gradients, memory), (fisher_too, gradients_too, less_memory) = outcomes
    assert_close(fisher_too, fisher)
    assert_close(gradients_too, gradients, 1e-5)
    assert less_memory < memory / 2


def test_an_adapter_without_effect_is_refused(tiny):
    network, rows = writer(tiny, "llama")
    network.backbone.spare = torch.nn.Sequential(torch.nn.Linear(2, 2))
    inject(network.backbone.spare, "0")
    with pytest.raises(InputError, match=r"spare\.0 would have no effect"):
        dry_run.inspect(network, rows.inputs(np.arange(1)))


def test_models_that_cannot_serve_are_refused(tiny, tmp_path):
    shutil.copytree(tiny("bert"), tmp_path / "bare", ignore=shutil.ignore_patterns("token*", "vocab*"))
    (tmp_path / "empty").mkdir()
    for folder, shape, message in [
        (tmp_path / "bare", TEXT, "no tokenizer"),
        (tmp_path / "empty", TEXT, "could not be loaded"),
        (tiny("bert"), RESPONSES, "needs a model that writes text"),
        (tiny("t5"), DataShape("text", outputs="text"), "is an encoder-decoder"),
        (tiny("vit"), TEXT, "does not read text"),
        (tiny("bert"), DataShape("images"), "does not read images"),
    ]:
        with pytest.raises(InputError, match=message):
            HuggingFace(str(folder)).build(shape)


def test_a_models_own_code_runs_only_when_asked_for(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    shutil.copytree(tiny("bert"), "own")
    code = "import transformers\nopen('ran', 'w').close()\n"
    code += "class Config(transformers.BertConfig):\n    model_type = 'own'\n"
    Path("own/code.py").write_text(code + "class Model(transformers.BertModel):\n    config_class = Config\n")
    config = json.loads(Path("own/config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "code.Config", "AutoModel": "code.Model"}}
    Path("own/config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"model\.trust_remote_code=true"):
        HuggingFace("own").build(TEXT)
    assert not Path("ran").exists()
    assert type(HuggingFace("own", trust_remote_code=True).build(TEXT).backbone).__name__ == "Model"
