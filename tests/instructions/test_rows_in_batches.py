"""A row comes out of a batch, packed or padded, as transformers computes it alone."""

import random

import numpy as np
import pytest
import torch
import transformers as hf
from torch.nn import functional as F

from perdure.data.sequences import SequenceRows, TokenSequence
from perdure.distributed.hardware import Hardware
from perdure.evaluation.scoring import Scorer
from perdure.models.hf import architectures
from perdure.models.hf.language import LanguageNetwork
from perdure.models.hf.packing import Packing
from perdure.models.hf.pooled import PooledNetwork
from tiny_models import VOCABULARY

# Each architecture takes those of these settings that it has.
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"intermediate_size": 48, "ffn_dim": 48, "word_embed_proj_dim": 32, "vocab_size": len(VOCABULARY)}
SIZES |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1, "sliding_window": 4, "use_sliding_window": True}
SIZES |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4) | {"num_experts_per_tok": 2}
SIZES |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"), 16)
SIZES |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "max_window_layers": 1, "rotary_dim": 4}
SIZES |= {"vocab_size_per_layer_input": len(VOCABULARY), "hidden_size_per_layer_input": 8}
SIZES |= {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4, "mamba_d_ssm": 64}
SIZES |= {"chunk_size": 4, "state_size": 4, "n_groups": 1}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
OWN_SIZES = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), _LATENT),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text"), _LINEAR),
    "gemma4_text": _WINDOWS | {"global_head_dim": 8},
    "gemma3n_text": _WINDOWS | {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "mamba2": {"num_heads": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 4},
    "llama4_text": {"floor_scale": 16, "attn_scale": 2.0, "no_rope_layers": [0, 1], "use_qk_norm": False},
    "rwkv": {"attention_hidden_size": 32, "rescale_every": 1},
}


def small_config(kind, **more):
    usual = hf.AutoConfig.for_model(kind)
    sizes = {key: SIZES[key] for key in SIZES if key in vars(usual) or key in usual.attribute_map}
    return hf.AutoConfig.for_model(kind, **sizes | OWN_SIZES.get(kind, {}) | more)


def random_model(config, loader=hf.AutoModelForCausalLM):
    """No bias is zero and no norm is the identity, as those would hide padding."""
    torch.manual_seed(0)
    model = loader.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.generation_config = hf.GenerationConfig()
    return model


@pytest.fixture
def writer(tiny):
    def build(kind, **more):
        network = LanguageNetwork(random_model(small_config(kind, **more)), kind).eval()
        network.read_text(hf.AutoTokenizer.from_pretrained(tiny("llama")), 64)
        network.choose_end_tokens(chat=False)
        return network, random_model(small_config(kind, **more))

    return build


def some_rows(network, lengths=(14, 3, 9, 3, 6)):
    draw, words = random.Random(0), range(5, 30)
    sequences = [
        TokenSequence(row, [7, 8, *draw.choices(words, k=length)], draw.choices(words, k=1 + row % 3))
        for row, length in enumerate(lengths)
    ]
    return sequences, SequenceRows.of(sequences, network)


def assert_as_if_alone(network, plain):
    sequences, rows = some_rows(network)
    inputs, written = rows.inputs(np.arange(len(rows))), []
    network.start_packing()
    network.features(inputs)[inputs["response_mask"].bool()].logsumexp(1).sum().backward()
    for one, found in zip(sequences, network.features(inputs), strict=True):
        logits = plain(torch.tensor([[*one.prompt, *one.response[:-1]]]), use_cache=False).logits[0]
        torch.testing.assert_close(found[: len(one.response)], logits[-len(one.response) :], rtol=1e-3, atol=1e-3)
        logits[-len(one.response) :].logsumexp(1).sum().backward()
    ours, theirs = (own.get_input_embeddings().weight.grad for own in (network.backbone, plain))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max())
    for one in sequences:
        new = plain.generate(torch.tensor([one.prompt]), max_new_tokens=5, eos_token_id=1, pad_token_id=0)
        written.append(network.tokenizer.decode(new[0, len(one.prompt) :], skip_special_tokens=True).strip())
    assert network.generate(inputs, 5) == written


@pytest.mark.sampled(8)
@pytest.mark.parametrize("kind", sorted(architectures.PADDED_ON_THE_LEFT))
def test_every_listed_architecture(kind, writer):
    if kind not in hf.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    network, plain = writer(kind)
    if hasattr(network.backbone.base_model, "gradient_checkpointing"):
        network.checkpoint_blocks()
    assert_as_if_alone(network, plain)
    assert network.packs == (kind in architectures.PACKED), network.why_not_packed


@pytest.mark.parametrize("kind", ["llama4_text", "rwkv"])
def test_one_that_counts_indices_or_ignores_the_mask_is_neither_packed_nor_padded_on_the_left(kind, writer):
    network, plain = writer(kind)
    plain.config.rescale_every = 0
    assert_as_if_alone(network, plain)
    assert not network.packs and network.why_not_packed


def test_rwkv_keeps_its_weights_when_it_is_scored(writer):
    network, _ = writer("rwkv")
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    network.features(some_rows(network)[1].inputs(np.arange(2)))
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_rows_that_would_change_the_rotations_of_their_batch_are_scored_alone(writer):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    network, _ = writer("phi3", rope_parameters=rope, original_max_position_embeddings=12)
    _, rows = some_rows(network)
    assert [batch.tolist() for batch in Scorer(network, Hardware("cpu"), 64).batches(rows)] == [[0], [2], [4, 1, 3]]


@pytest.mark.parametrize(("kind", "batches"), [("bert", 1), ("fnet", 5), ("convbert", 5)])
def test_an_encoder_that_padding_reaches_scores_each_row_alone(kind, batches, tiny):
    network = PooledNetwork(random_model(small_config(kind), hf.AutoModel), kind)
    network.read_text(hf.AutoTokenizer.from_pretrained(tiny("llama")), 64)
    assert len(Scorer(network, Hardware("cpu"), 64).batches(some_rows(network)[1])) == batches


def test_padding_is_spread_over_the_packed_tokens():
    tokens = torch.tensor([[5] * 40, *[[6] + [0] * 39] * 7])
    layout = Packing.of(tokens, (tokens > 0).long(), share_beginnings=False)
    assert layout.places.flatten().bincount().max() == 7  # 320 places for 47 tokens


@pytest.mark.parametrize("kind", ["qwen2", "llama4_text"])
@pytest.mark.parametrize("packs", [False, True])
def test_grouped_queries_get_a_fused_kernel_in_either_precision(kind, packs, writer, monkeypatch):
    """CUDA has one for groups in bfloat16, and in float32 only for equal numbers of heads."""
    network, _ = writer(kind, use_sliding_window=False)
    if packs:
        network.start_packing()
    attend, seen = F.scaled_dot_product_attention, set()

    def noting(query, key, *others, **more):
        seen.add((key.shape[1], more.get("enable_gqa", False)))
        return attend(query, key, *others, **more)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    inputs = some_rows(network)[1].inputs(np.arange(3))
    network.features(inputs)
    network.generate({name: tensor[:1] for name, tensor in inputs.items()}, 3)
    assert seen == {(4, False)}
    with torch.autocast("cpu", torch.bfloat16):
        network.features(inputs)
    assert (2, True) in seen
