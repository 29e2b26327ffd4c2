"""From adapters' folders to the folder of their merge."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from perdure.lora.peft_format import CONFIG_FILE, WEIGHTS_FILE, peft_files
from perdure.merging.heads import merged_manifest
from perdure.merging.inputs import MergeInput, read_inputs
from perdure.merging.low_rank import Truncation, relative_error
from perdure.merging.result import MergeResult
from perdure.merging.rules import MergeRule, mean
from perdure.storage.files import filling, to_json
from perdure.storage.folder import HEADS_FILE, RunFolder, check_unused
from perdure.storage.manifest import MANIFEST_FILE
from perdure.system.errors import InputError, WriteFailed

# What an exported adapter has beside its weights, so that it reads and writes as it did in its run.
_SETTINGS_FILES = ("generation_config.json", "tokenizer*", "chat_template.jinja", "preprocessor_config.json")


def merge_folders(places: Sequence[Path], rule: MergeRule, out: Path) -> MergeResult:
    """Merge adapters into `out`, whole or not at all. Returns the ranks, and the errors of any truncation."""
    rule.check()
    _check_count(rule, len(places))
    check_unused(out)
    inputs = read_inputs(places)
    weights = rule.coefficients(len(inputs))
    manifest, heads = merged_manifest(inputs, weights)
    updates = [one.adapter.updates for one in inputs]
    cuts: dict[str, Truncation] = {}
    for path in dict.fromkeys(path for own in updates for path in own):
        importances = [one.importance(path) for one in inputs] if rule.name == "fisher" else []
        if cut := rule.merge(path, [own.get(path) for own in updates], importances):
            cuts[path] = cut

    files = _adapter_files(inputs, weights, cuts)
    if manifest:
        files[MANIFEST_FILE] = manifest.to_json()
    if heads:
        files[HEADS_FILE] = _tensor_file(heads)
    for base in (RunFolder(one.folder).base for one in inputs):
        if base.exists():  # the weights that an exported adapter cannot do without
            files[base.name] = base.read_bytes()
    for file in (file for one in inputs for pattern in _SETTINGS_FILES for file in one.folder.glob(pattern)):
        if file.is_file():
            files.setdefault(file.name, file.read_bytes())
    try:
        with filling(out) as place:
            for name, content in files.items():
                (place / name).write_bytes(content.encode() if isinstance(content, str) else content)
    except WriteFailed as error:
        raise InputError(str(error)) from None
    errors = {path: relative_error([cut]) for path, cut in cuts.items() if cut.lost is not None}
    return {
        "folder": str(out),
        "ranks": {path: len(cut.update.a) for path, cut in cuts.items()},
        "relative_error": relative_error(list(cuts.values())),
        "errors": errors,
    }


def _check_count(rule: MergeRule, count: int) -> None:
    if rule.name == "slerp" and count != 2:
        raise InputError(f"slerp goes between exactly two adapters, and there are {count}.")
    changes_one = any(setting is not None for setting in (rule.weights, rule.density, rule.t, rule.rank))
    if count < (1 if changes_one else 2):
        raise InputError("Merging takes two adapters or more; or one, with --weights, --density or --rank.")
    if rule.weights is not None and len(rule.weights) != count:
        raise InputError(f"There are {len(rule.weights)} --weights for {count} adapters. Give one for each.")


def _adapter_files(
    inputs: Sequence[MergeInput], weights: Sequence[float], cuts: dict[str, Truncation]
) -> dict[str, bytes | str]:
    def given(field: str) -> list[Any]:
        return [value for one in inputs if (value := one.adapter.config.get(field))]

    config, tensors = peft_files(
        {path: cut.update for path, cut in cuts.items()},
        next(iter(given("base_model_name_or_path")), None),
        transposed=bool(given("fan_in_fan_out")),
        kernels={path: kernel for one in inputs for path, kernel in one.adapter.kernels.items()},
    )
    # PEFT wraps the model by its task type, and a classifier's wrapper expects the tensors of its head.
    unprefixed = [one.adapter for one in inputs if not one.prefix]
    others = [one.adapter.others for one in inputs]
    kinds = {kind for own in unprefixed if (kind := own.config.get("task_type")) and (own.others or not any(others))}
    saved = sorted({name for names in given("modules_to_save") for name in names})
    config |= {"task_type": kinds.pop() if len(kinds) == 1 else None, "modules_to_save": saved or None}
    config["revision"] = next(iter(given("revision")), None)
    config["auto_mapping"] = None if any(one.prefix for one in inputs) else next(iter(given("auto_mapping")), None)
    for name in dict.fromkeys(name for own in others for name in own):
        found = [(own[name], weight) for own, weight in zip(others, weights, strict=True) if name in own]
        tensors[f"base_model.model.{name}"] = mean(*zip(*found, strict=True))
    return {CONFIG_FILE: to_json(config), WEIGHTS_FILE: _tensor_file(tensors)}


def _tensor_file(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save({key: tensor.contiguous() for key, tensor in tensors.items()}, {"format": "pt"})
