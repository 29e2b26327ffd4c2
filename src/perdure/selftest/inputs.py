"""The random models and made-up tasks that the checks run on."""

import json
import random
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from perdure.models.hf.model import quiet_transformers
from perdure.system.seeding import borrowed_generators, reseed

_WORDS = [f"w{number}" for number in range(24)]
_VOCABULARY = ["<pad>", "</s>", "<unk>", *_WORDS]


def save_llama(
    folder: Path, width: int = 32, layers: int = 2, vocabulary: int = len(_VOCABULARY), query_groups: int = 1
) -> Path:
    """With `query_groups`, so many heads of queries share each head of keys and values."""
    heads = max(2, width // 128)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads * query_groups, "num_key_value_heads": heads}
    config = transformers.LlamaConfig(vocab_size=vocabulary, initializer_range=width**-0.5, eos_token_id=1, **sizes)
    _save(transformers.LlamaForCausalLM, config, folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(_VOCABULARY)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return folder


def save_dinov2(folder: Path) -> Path:
    """Its images are larger than its table of positions, which it therefore resamples."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    # Without the tensors that never get a gradient, a mask token and the keys' bias, and with large enough others.
    config = transformers.Dinov2Config(use_mask_token=False, qkv_bias=False, initializer_range=0.2, **sizes)
    _save(transformers.Dinov2Model, config, folder)
    transformers.ViTImageProcessorPil(size={"height": 12, "width": 12}).save_pretrained(folder)
    return folder


def _save(kind: type, config: object, folder: Path) -> None:
    with borrowed_generators(), quiet_transformers(), torch.device("cpu"):
        reseed(0, "check")
        kind(config).save_pretrained(folder)


def write_text_tasks(folder: Path, rows: int = 41, prompt_words: range = range(4, 10)) -> Path:
    """The response repeats a word that depends on the task, a number of times that depends on the prompt's last word.

    So answers differ in length, and with an odd number of rows two ranks have unequal work.
    """
    draw = random.Random(0)
    for task, word in (("first", "w0"), ("second", "w1")):
        (folder / task).mkdir(parents=True)
        for split, count in (("train", rows), ("validation", 5), ("test", 9)):
            lines = []
            for _ in range(count):
                prompt = draw.choices(_WORDS, k=draw.choice(prompt_words))
                response = [word] * (1 + _WORDS.index(prompt[-1]) % 3)
                lines.append(json.dumps({"prompt": " ".join(prompt), "response": " ".join(response)}))
            (folder / task / f"{split}.jsonl").write_text("\n".join(lines))
    return folder


def write_image_tasks(folder: Path) -> Path:
    """Telling dark noise from light."""
    draw = np.random.default_rng(0)
    for place in (folder / "shade" / split / label for split in ("train", "test") for label in "01"):
        place.mkdir(parents=True)
        for number in range(10):
            pixels = draw.integers(0, 128, (12, 12, 3)) + 100 * int(place.name)
            Image.fromarray(pixels.astype(np.uint8)).save(place / f"{number}.png")
    return folder
