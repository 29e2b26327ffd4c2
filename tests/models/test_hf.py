import shutil

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2Model, T5Config

from perdure import InputError
from perdure.models.hf import HuggingFace
from perdure.models.network import DataShape
from perdure.tasks.rows import TextRows

TEXT = DataShape(features=None, shared_outputs=None)


def encode(network, **columns):
    from datasets import Dataset

    return TextRows(torch.zeros(len(columns["text"])), Dataset.from_dict(columns)).encode(network)


@pytest.fixture
def tiny_gpt2(tiny_bert, tmp_path):
    AutoTokenizer.from_pretrained(tiny_bert).save_pretrained(tmp_path / "gpt2")
    config = GPT2Config(vocab_size=40, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2Model(config).save_pretrained(tmp_path / "gpt2")
    return tmp_path / "gpt2"


@pytest.mark.parametrize("pooling", ["mean", "native"])
@pytest.mark.parametrize(("model", "targets"), [("tiny_bert", ["key", "query", "value"]), ("tiny_gpt2", ["c_attn"])])
def test_features_do_not_depend_on_padding(model, targets, pooling, request):
    network = HuggingFace(str(request.getfixturevalue(model)), pooling).build(TEXT).eval()
    rows = encode(network, text=["purr", "the very wet umbrella is of today", "bark"])
    together = network.features(rows.inputs(np.arange(3)))
    torch.testing.assert_close(together, torch.cat([network.features(rows.inputs(np.array([i]))) for i in range(3)]))
    assert not torch.allclose(together[0], together[2])
    assert network.default_targets() == targets


def test_pairs_are_encoded_as_the_tokenizer_would_and_truncation_is_counted(tiny_bert):
    network = HuggingFace(str(tiny_bert), max_length=6).build(TEXT)
    columns = {"text": ["purr", "the very wet umbrella", "a bark"], "text_pair": ["meow", "is hot", "nest"]}
    rows = encode(network, **columns)
    expected = network.tokenizer(*columns.values(), padding=True, truncation=True, max_length=6, return_tensors="pt")
    torch.testing.assert_close(rows.inputs(np.arange(3)), dict(expected))
    assert rows.truncated_rows() == 1


def test_models_that_cannot_serve_are_refused(tiny_bert, tmp_path):
    shutil.copytree(tiny_bert, tmp_path / "bare", ignore=shutil.ignore_patterns("token*", "vocab*"))
    T5Config().save_pretrained(tmp_path / "t5")
    (tmp_path / "empty").mkdir()
    for name, message in (("bare", "no tokenizer"), ("t5", "encoder-decoder"), ("empty", "could not be loaded")):
        with pytest.raises(InputError, match=message):
            HuggingFace(str(tmp_path / name)).build(TEXT)
