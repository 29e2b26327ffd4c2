"""Storing a model that was given in Python, so that `model=module` or `model=hf` can read it."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from perdure.lora import lora_layers
from perdure.models import pickling
from perdure.models.hf.model import quiet_transformers
from perdure.storage import hub_access
from perdure.system.errors import InputError, is_out_of_memory, one_line
from perdure.system.seeding import borrowed_generators


def is_of_transformers(module: object) -> bool:
    """Whether it is a transformers model. This goes by name, so that other models need not import that library."""
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def write_module(module: nn.Module, folder: Path) -> str:
    """Store a copy in float32, on the CPU. Returns a name that is equal only for the same code and weights."""
    if lora_layers(module):
        raise InputError("The module has LoRA layers already, and a run adds its own. Merge them, or use adapter.init.")
    if not list(module.parameters()):
        raise InputError("The module has no parameters, so it has nothing to learn. Leave model= out for an MLP.")
    try:
        # Not deepcopy, after which a function that the module holds would still call the original's layers.
        copy = pickling.loads(pickling.dumps(module)).to("cpu").float().eval()
        copy = copy if next(copy.children(), None) else nn.Sequential(copy)  # as LoRA replaces a layer in its parent
        classes = {type(part) for part in module.modules()}
        pickling.write(folder, pickling.dumps(copy), classes)
        trains = [parameter.requires_grad for parameter in copy.parameters()]
        return pickling.content_name(copy, classes, trains)
    except OSError:
        raise
    except Exception as error:  # pickling raises whatever the module's own code does
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"The module cannot be stored with the run ({one_line(error)}). Remove what cannot be pickled from it."
        ) from None


def write_transformer(model: Any, preprocessor: Any, inputs: str, folder: Path) -> str:
    """Store a model as transformers does, with its tokenizer or image processor. `inputs` is "text" or "images"."""
    with quiet_transformers():
        _check_is_as_configured(model)
        (preprocessor or _preprocessor_of(model, inputs)).save_pretrained(folder)
        config = model.config
        model.config = type(config).from_dict(config.to_dict())  # which saving changes
        try:
            model.save_pretrained(folder)
        finally:
            model.config = config
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            digest.update(json.dumps(path.name).encode() + hashlib.file_digest(file, "sha256").digest())
    return f"{type(model).__name__}-{digest.hexdigest()[:16]}"


def _check_is_as_configured(model: Any) -> None:
    """Refuse a model that differs from what its config builds, since only its config and weights are stored."""
    is_plain = type(model).__module__.startswith("transformers.")
    if is_plain:
        with torch.device("meta"), borrowed_generators():
            is_plain = repr(type(model)(type(model.config).from_dict(model.config.to_dict()))) == repr(model)
    hooks = (
        hook for part in model.modules() for hook in (*part._forward_hooks.values(), *part._forward_pre_hooks.values())
    )
    is_hooked = any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
    if not is_plain or is_hooked:
        raise InputError(
            f"This {type(model).__name__} has code, layers or hooks that its config does not describe, and texts and "
            "images are read only by transformers' own models. Give it unchanged, or give it rows of tensors."
        )


def _preprocessor_of(model: Any, inputs: str) -> Any:
    from transformers import AutoTokenizer
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    loader, kind = (AutoImageProcessor, "image_processor") if inputs == "images" else (AutoTokenizer, "tokenizer")
    missing = InputError(f"No {kind} is known for this {type(model).__name__}. Give model=(model, {kind}).")
    if not model.name_or_path:
        raise missing
    try:
        with hub_access.reading_model(model.name_or_path, loader.__name__):
            return loader.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError):
        raise missing from None
