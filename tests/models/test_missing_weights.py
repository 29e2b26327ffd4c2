"""Checkpoints that lack some of their architecture's tensors."""

import shutil
from pathlib import Path

import pytest
import transformers as hf
from safetensors.torch import load_file, save_file

import perdure
from perdure import InputError
from perdure.models.hf.model import HuggingFace
from perdure.models.network import DataShape


def without(folder, part):
    shutil.copytree(folder, "model")
    tensors = load_file(Path(folder, "model.safetensors"))
    kept = {name: tensor for name, tensor in tensors.items() if part not in name}
    assert len(kept) < len(tensors)
    save_file(kept, "model/model.safetensors", {"format": "pt"})
    return str(Path("model").absolute())


@pytest.mark.parametrize(
    ("name", "part", "settings", "message"),
    [
        ("bert", "layer.1.output.dense.weight", {}, r"lacks encoder\.layer\.1\.output\.dense\.weight, which would"),
        ("bert", "layer.0.", {"pooling": "native"}, r"lacks bert\.encoder\.layer\.0\..* and 12 more"),
        ("llama", "lm_head", {}, r"lacks lm_head\.weight, so it cannot write.*model\.head=linear"),
        ("llama", "layers.1.mlp.up", {"dtype": "bfloat16"}, r"lacks model\.layers\.1\.mlp\.up_proj\.weight"),
        ("t5", "decoder.final", {}, r"lacks decoder\.final_layer_norm\.weight"),
        ("resnet", "running_var", {}, "running_var"),
    ],
)
def test_a_tensor_that_the_run_would_read_is_named(name, part, settings, message, tiny):
    with pytest.raises(InputError, match=message):
        HuggingFace(without(tiny(name), part), **settings).build(DataShape("images" if name == "resnet" else "text"))


@pytest.mark.parametrize(
    ("name", "part", "inputs", "settings"),
    [
        ("bert", "pooler", "text", {}),
        ("bert", "pooler", "text", {"pooling": "native"}),
        ("llama", "lm_head", "text", {"head": "linear"}),
        ("t5", "decoder", "text", {"head": "linear"}),
        ("gemma3", "vision_tower", "text", {}),
        ("clip", "text_model", "images", {}),
        ("dinov2", "mask_token", "images", {}),
        ("resnet", "num_batches_tracked", "images", {}),
    ],
)
def test_one_that_it_never_reads_is_no_matter(name, part, inputs, settings, tiny, warnings):
    HuggingFace(without(tiny(name), part), **settings).build(DataShape(inputs))
    assert not warnings()


def test_a_new_run_is_refused_before_it_has_a_folder_and_a_stored_one_still_builds(on_text, tiny_bert, warnings):
    model = without(tiny_bert, "word_embeddings")
    with pytest.raises(InputError, match="word_embeddings"):
        perdure.run([*on_text, f"model.name='{model}'", "out=run"])
    assert not Path("run").exists()
    assert HuggingFace(model, rules_version=2).build(DataShape("text")).made == ["embeddings.word_embeddings.weight"]
    assert "drawn them at random" in warnings()
    hf.AutoModel.from_pretrained(model).save_pretrained(model)  # as the message advises
    assert not HuggingFace(model).build(DataShape("text")).made
