"""Tiny random models of each architecture, and the made-up words that they know."""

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
}


def save(name, folder):
    torch.manual_seed(0)
    _MODELS[name.removesuffix("-chat")]().save_pretrained(folder)
    if name in ("vit", "dinov2"):
        hf.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(folder)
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
