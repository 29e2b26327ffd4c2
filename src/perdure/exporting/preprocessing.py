"""Saving a model's tokenizer or image processor, set to prepare rows as the run did."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any


def write_preprocessing(place: Path, network: Any) -> None:
    """`network` is a `HubNetwork`."""
    tokenizer, text = network.tokenizer, network.text
    if tokenizer is None:
        network.processor.do_convert_rgb = network.image_mode == "RGB"
        network.processor.save_pretrained(place)
        return
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(text.pad_id)
    tokenizer.chat_template = text.chat_template or tokenizer.chat_template
    # A batch must be padded so that each row comes out as it does alone.
    side = "left" if network.generative and not text.encoder_decoder else "right"
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = side
    if not network.generative:
        tokenizer.model_max_length = text.max_length
    if not network.generative and tokenizer.is_fast:  # for those who read tokenizer.json without transformers
        tokenizer.backend_tokenizer.enable_truncation(text.max_length, direction=tokenizer.truncation_side)
        tokenizer.backend_tokenizer.enable_padding(pad_id=text.pad_id, pad_token=tokenizer.pad_token)
    tokenizer.save_pretrained(place)


def tidy_texts_as_predict_does(file: Path, templates: Collection[str]) -> None:
    """Have a saved tokenizer.json compose accents, and strip the white space round a text.

    It would also strip an added token, and round one. So it does not where those hold spaces or are in `templates`.
    """
    stored = json.loads(file.read_bytes())
    added, own = [token["content"] for token in stored["added_tokens"]], stored["normalizer"]
    steps: list[dict[str, Any]] = [{"type": "NFC"}]
    if not any(token != token.strip() or any(token in text for text in templates) for token in added):
        steps.append({"type": "Strip", "strip_left": True, "strip_right": True})
    stored["normalizer"] = {"type": "Sequence", "normalizers": steps + (own.get("normalizers", [own]) if own else [])}
    file.write_text(json.dumps(stored, ensure_ascii=False), encoding="utf-8")
