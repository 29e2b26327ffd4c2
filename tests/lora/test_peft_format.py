import copy
import json

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel, BertConfig, GPT2Config

from perdure.lora import inject, peft_format

CONFIGS = {
    "bert": (BertConfig(vocab_size=20, hidden_size=16, num_hidden_layers=2, num_attention_heads=2), ["query", "value"]),
    "gpt2": (GPT2Config(vocab_size=20, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0), ["c_attn"]),
}


@pytest.mark.parametrize("architecture", CONFIGS)
@pytest.mark.parametrize("rslora", [False, True])
def test_peft_gives_the_same_outputs_after_uneven_growth(architecture, rslora, tmp_path):
    config, targets = CONFIGS[architecture]
    torch.manual_seed(0)
    base = AutoModel.from_config(config).eval()
    ours, tokens = copy.deepcopy(base), torch.randint(20, (2, 5))
    layers = list(inject(ours, targets, rank=3, alpha=5, rslora=rslora).values())
    layers[0].grow(2)
    for layer in layers:
        layer.set_B(torch.randn_like(layer.lora_B))
    settings, tensors = peft_format.peft_adapter(ours, "base")
    (tmp_path / peft_format.CONFIG_FILE).write_text(json.dumps(settings))
    save_file(tensors, tmp_path / peft_format.WEIGHTS_FILE)

    plain, expected = base(tokens).last_hidden_state, ours(tokens).last_hidden_state
    assert (plain - expected).abs().max() > 0.01
    theirs = peft.PeftModel.from_pretrained(base, tmp_path)
    torch.testing.assert_close(theirs(input_ids=tokens).last_hidden_state, expected, atol=1e-5, rtol=0)
