"""Tiny random models of each architecture, and the made-up words that they know."""

from functools import partial

import tokenizers
import torch
import transformers as hf

TOPICS = {
    "animals": {"cat": "purr whisker meow", "dog": "bark fetch leash", "bird": "wing nest tweet"},
    "weather": {"rain": "wet umbrella drizzle", "sun": "hot bright shade"},
}
FILLER = ["the", "a", "very", "some", "is", "and", "of", "today"]
WORDS = FILLER + [word for topic in TOPICS.values() for text in topic.values() for word in text.split()]
LABELS = [label for topic in TOPICS.values() for label in topic]
VOCABULARY = [
    "<pad>",
    "</s>",
    "<unk>",
    "<user>",
    "<bot>",
    *WORDS,
    *LABELS,
    *TOPICS,
    "Task",
    "Options",
    "Answer",
    ":",
    ",",
]
CHAT = "{% for m in messages %}<user> {{ m.content }} {% endfor %}{% if add_generation_prompt %}<bot> {% endif %}"

_IDS = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_TEXT = _SIZES | _IDS | {"initializer_range": 0.2}
_GEMMA = _TEXT | {"num_key_value_heads": 1, "head_dim": 16}
_PATCHES = _SIZES | {"image_size": 8, "patch_size": 4, "initializer_range": 0.2}
_BART = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}
_RELATIVE = {"relative_attention": True, "position_buckets": 8, "share_att_key": True, "pos_att_type": ["p2c", "c2p"]}
_STAGES = {"depths": [1, 1], "num_heads": [1, 2], "initializer_range": 0.2}
_MOBILE = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 1, "initializer_range": 0.3}
_EFFICIENT = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128, "initializer_range": 0.5}


def _from_config(loader, kind, **settings):
    return loader.from_config(hf.AutoConfig.for_model(kind, **settings))


_MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(initializer_range=0.2, **_SIZES, **_IDS)),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=32, n_layer=2, n_head=2, n_positions=64, initializer_range=0.2, **_IDS)
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=2, decoder_start_token_id=0, **_IDS)
    ),
    "mamba": lambda: hf.MambaForCausalLM(
        hf.MambaConfig(hidden_size=32, state_size=4, num_hidden_layers=2, initializer_range=0.2, **_IDS)
    ),
    "roberta": lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(initializer_range=0.2, **_SIZES, **_IDS)),
    **{
        kind: lambda kind=kind: hf.AutoModelForCausalLM.from_config(
            hf.AutoConfig.for_model(kind, num_key_value_heads=1, head_dim=16, initializer_range=0.2, **_SIZES, **_IDS)
        )
        for kind in ("mistral", "qwen2", "qwen3", "gemma")
    },
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(image_size=8, patch_size=4, initializer_range=0.2, **_SIZES)),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(image_size=8, patch_size=4, initializer_range=0.2, **_SIZES)
    ),
    "bart": lambda: hf.BartForConditionalGeneration(
        hf.BartConfig(d_model=32, decoder_start_token_id=3, init_std=0.2, **_BART, **_IDS)
    ),
    "t5gemma": lambda: hf.T5GemmaForConditionalGeneration(
        hf.T5GemmaConfig(encoder=_GEMMA | {"bos_token_id": 3}, decoder=_GEMMA | {"bos_token_id": 3}, **_IDS)
    ),
    "gemma3": lambda: hf.Gemma3ForConditionalGeneration(
        hf.Gemma3Config(text_config=_GEMMA, vision_config=_PATCHES, mm_tokens_per_image=4)
    ),
    "bidirectional-gemma3": lambda: hf.Gemma3ForCausalLM(
        hf.Gemma3TextConfig(use_bidirectional_attention=True, **_GEMMA | {"initializer_range": 0.02})
    ),
    **{
        kind: partial(_from_config, hf.AutoModelForCausalLM, kind, **_GEMMA)
        for kind in ("gemma2", "gemma3_text", "olmo2", "phi3", "phi")
    },
    "mixtral": partial(_from_config, hf.AutoModelForCausalLM, "mixtral", num_local_experts=3, **_GEMMA),
    "gpt_neox": partial(_from_config, hf.AutoModelForCausalLM, "gpt_neox", **_TEXT),
    "falcon": partial(_from_config, hf.AutoModelForCausalLM, "falcon", **_TEXT),
    "opt": partial(_from_config, hf.AutoModelForCausalLM, "opt", ffn_dim=48, word_embed_proj_dim=32, **_TEXT),
    "bloom": partial(_from_config, hf.AutoModelForCausalLM, "bloom", **_TEXT),
    **{kind: partial(_from_config, hf.AutoModel, kind, **_TEXT) for kind in ("xlm-roberta", "electra", "modernbert")},
    "albert": partial(_from_config, hf.AutoModel, "albert", embedding_size=16, **_TEXT),
    "distilbert": partial(_from_config, hf.AutoModel, "distilbert", hidden_dim=48, **_TEXT),
    "deberta-v2": partial(_from_config, hf.AutoModel, "deberta-v2", **_RELATIVE, **_TEXT),
    "xlnet": partial(_from_config, hf.AutoModel, "xlnet", d_model=32, n_layer=1, n_head=2, d_inner=48, **_IDS),
    "vit_mae": partial(_from_config, hf.AutoModel, "vit_mae", **_PATCHES),
    "swin": partial(
        _from_config, hf.AutoModel, "swin", image_size=8, patch_size=1, embed_dim=8, window_size=2, **_STAGES
    ),
    "resnet": partial(_from_config, hf.AutoModel, "resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
    "convnext": partial(
        _from_config, hf.AutoModel, "convnext", patch_size=2, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]
    ),
    "regnet": partial(
        _from_config, hf.AutoModel, "regnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], groups_width=4
    ),
    "mobilenet_v2": partial(
        _from_config,
        hf.AutoModel,
        "mobilenet_v2",
        depth_multiplier=0.1,
        finegrained_output=False,
        initializer_range=0.3,
    ),
    "efficientnet": partial(_from_config, hf.AutoModel, "efficientnet", **_EFFICIENT),
    "mobilevit": partial(_from_config, hf.AutoModel, "mobilevit", **_MOBILE),
    **{
        kind: partial(_from_config, hf.AutoModel, kind, text_config=_TEXT, vision_config=_PATCHES)
        for kind in ("clip", "siglip", "siglip2")
    },
}
ENCODERS = ("bert", "roberta", "xlm-roberta", "electra", "modernbert", "albert", "distilbert", "deberta-v2")
WRITERS = (
    *("llama", "qwen3", "mixtral", "gemma2", "gemma3_text", "gemma3", "phi", "phi3", "olmo2", "gpt2", "gpt_neox"),
    *("falcon", "opt", "bloom", "mamba", "t5", "t5gemma", "bart"),
)
VISION = ("vit", "dinov2", "swin", "mobilevit", "resnet", "convnext", "clip", "siglip")


def save(name, folder):
    torch.manual_seed(0)
    _MODELS[name.removesuffix("-chat")]().save_pretrained(folder)
    if name in (*VISION, "vit_mae", "siglip2", "regnet", "mobilenet_v2", "efficientnet"):
        side = {"mobilevit": 64, "efficientnet": 32}.get(name, 8)
        processor = hf.ViTImageProcessorPil(size={"height": side, "width": side})
        if name in ("resnet", "convnext"):
            processor = hf.ConvNextImageProcessorPil(size={"shortest_edge": side})
        processor.save_pretrained(folder)
        if name != "clip":
            return folder
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(VOCABULARY)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if name == "t5":
        words.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    padding = {} if name == "gpt2" else {"pad_token": "<pad>"}
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="</s>", unk_token="<unk>", extra_special_tokens=["<user>", "<bot>"], **padding
    )
    tokenizer.chat_template = CHAT if name.endswith("-chat") else None
    tokenizer.save_pretrained(folder)
    return folder
