"""A run's model in forms that work without perdure: a PEFT adapter, or a whole Hugging Face model."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from perdure.adapters.base import Adapter, NoAdapter
from perdure.adapters.prompts import PromptAdapter
from perdure.building.config import RunConfig
from perdure.checkpointing.tensor_tree import flat_bytes
from perdure.exporting import generation_settings
from perdure.heads.base import CosineHead, Head, LinearHead
from perdure.heads.closed_form import ClosedFormHead, KernelDiscriminant, LinearDiscriminant, NearestMean
from perdure.heads.fitted import is_fitted, is_temporary
from perdure.inference import loading
from perdure.lora import lora_layers
from perdure.lora.inject import merge_layers, remove
from perdure.lora.peft_format import CONFIG_FILE, WEIGHTS_FILE
from perdure.lora.peft_reader import read_adapter, read_tensors
from perdure.models.hf.language import LanguageNetwork
from perdure.models.hf.model import HuggingFace, quiet_transformers
from perdure.models.hf.network import HubNetwork
from perdure.models.hf.pooled import PooledNetwork
from perdure.models.loading.quantized import unquantize
from perdure.models.mlp import MLPNetwork
from perdure.models.network import Network
from perdure.state.adapter_folder import AdapterFolder, peft_task
from perdure.storage.files import filling, to_json
from perdure.storage.folder import BACKBONE_FILE, HEADS_FILE, LEARNER_FILE, RunFolder, check_unused
from perdure.storage.manifest import MANIFEST_FILE
from perdure.system.errors import InputError, suggest
from perdure.system.warning_log import warn
from perdure.tasks.sequence import Task


def export(folder: RunFolder, config: RunConfig, out: Path, after: str | None, task: str | None, merged: bool) -> str:
    """Write the model to `out`, whole or not at all. Returns what its user must know to load it, if anything."""
    check_unused(out)
    if isinstance(config.adapter, PromptAdapter):
        raise InputError(
            f"adapter={config.choices['adapter']} chooses prompts for each row, which neither PEFT nor transformers "
            "can do. Use the run with perdure.load or `perdure predict`."
        )
    saved = AdapterFolder.read(loading.adapter_after(folder, after))
    if saved.manifest.adapter_per_task and len(saved.sequence.tasks) > 1:
        names = [known.name for known in saved.sequence.tasks]
        if config.method.router is not None and task is None:
            raise InputError(
                f"{config.method_name} chooses an adapter for each row, which neither PEFT nor transformers can do. "
                "Use the run with perdure.load or `perdure predict`. "
                f"Or export one task's adapter with --task: {', '.join(names)}."
            )
        if (task or after) not in names:
            raise InputError(f"Each task has its own adapter, so name one with --task: {', '.join(names)}.")
        task = after = task or after
        saved = AdapterFolder.read(loading.adapter_after(folder, after))
    if not merged:
        _check_is_an_adapter(saved, config)
    heads = _chosen_heads(saved, task)
    native = getattr(config.model, "pooling", None) == "native"
    is_linear = type(config.head) in (LinearHead, NearestMean, LinearDiscriminant) or (
        type(config.head) is KernelDiscriminant and config.head.width == 0
    )
    if heads and native and not is_linear:
        raise InputError(
            f"transformers' classifiers end in a linear layer, which head={config.choices['head']} is not."
        )
    config.trainer.precision = "32-true"
    network = loading.load(folder, config, after).network if merged or native else _without_weights(config, saved)
    if network is not None:
        unquantize(network)
    if config.quantize != "none" and not merged:
        warn(f"This adapter was trained on a base in {config.quantize}, and needs one. A --merged model does not.")

    tasks = [known for known in saved.sequence.tasks if known.name == task] or saved.sequence.tasks
    if merged and isinstance(network, MLPNetwork):  # its first layer will standardise, so its user must not
        saved.manifest.shape.pop("standardisation", None)
    with filling(out) as place:
        _write_heads(place, saved, task, config.head)
        if network is not None and merged:
            _write_merged(place, network, saved, heads, tasks, config.adapter)
        else:
            _write_adapter(place, folder, saved, network, heads, tasks)
    if isinstance(network, PooledNetwork) and not (network.classifier and heads):
        return f"It is a feature extractor, whose heads are in {HEADS_FILE}. Classify with `perdure predict`."
    if isinstance(network, LanguageNetwork) and not merged:
        return (
            "PEFT does not read an adapter's end tokens and decoding settings by itself. "
            f"Load it with generation_config=GenerationConfig.from_pretrained({str(out)!r})."
        )
    return ""


def _check_is_an_adapter(saved: AdapterFolder, config: RunConfig) -> None:
    if saved.manifest.scales and not saved.manifest.growth:
        changed = (saved.manifest.changed_base or [""])[0].removeprefix("backbone.")
        raise InputError(f"This run also changed the base's {changed}, which an adapter would drop. Add --merged.")
    if saved.manifest.scales:
        raise InputError("This model has grown, and an adapter would drop its new weights. Add --merged.")
    if (saved.path / BACKBONE_FILE).exists():
        if isinstance(config.adapter, NoAdapter):
            raise InputError("This run trained all weights, so it has no adapter. Add --merged.")
        raise InputError("This run's adapter is not perdure's LoRA, so PEFT could not load it. Add --merged.")
    if saved.manifest.beyond_peft:
        raise InputError(f"PEFT cannot apply LoRA to {saved.manifest.beyond_peft[0]}. Add --merged.")


def _without_weights(config: RunConfig, saved: AdapterFolder) -> Network | None:
    """A Hugging Face model's tokenizer and settings, which an adapter takes along. Its weights may be too large."""
    if not isinstance(config.model, HuggingFace):
        return None
    # Only its weights could show that a model which seems to write was used as an encoder.
    model = replace(config.model, quantize="none", head="linear" if saved.manifest.heads else config.model.head)
    network = model.build(saved.shape, placement=None)
    if isinstance(network, LanguageNetwork):
        generation_settings.read_own(network)
    return network


def _chosen_heads(saved: AdapterFolder, task: str | None) -> list[str]:
    """The heads that make one classifier: all that there are, unless each task has its own."""
    sequence = saved.sequence
    names = [known.name for known in sequence.tasks]
    if task is not None and task not in (*names, *sequence.head_labels):
        raise InputError(f"--task {task} is not one of the tasks learned. {suggest(task, names)}")
    if sequence.scenario != "task" or len(sequence.head_labels) <= 1:
        return list(sequence.head_labels)
    return [] if task is None else [task]


def _write_heads(place: Path, saved: AdapterFolder, task: str | None, kind: Head) -> None:
    manifest = saved.manifest
    if task is not None and manifest.scenario == "task" and manifest.heads:
        heads, tasks = [h for h in manifest.heads if h.name == task], [t for t in manifest.tasks if t["name"] == task]
        manifest = replace(manifest, heads=heads, tasks=tasks)
    (place / MANIFEST_FILE).write_text(manifest.to_json())
    if kept := tuple(f"{head.tensors}." for head in manifest.heads if head.tensors is not None):
        stored = read_tensors(saved.path / HEADS_FILE)
        tensors = {k: v for k, v in stored.items() if k.startswith(kept) and not (is_fitted(kind) and is_temporary(k))}
        if isinstance(kind, CosineHead) and not kind.align:
            tensors = {key: kind.scale * F.normalize(weight, dim=1) for key, weight in tensors.items()}
        if isinstance(kind, ClosedFormHead):
            projection = kind.projection(stored[f"{kept[0]}temporary.weight"].shape[1])
            tensors |= {} if projection is None else {"projection": projection}
        (place / HEADS_FILE).write_bytes(flat_bytes(tensors))


def _classifier(network: HubNetwork, saved: AdapterFolder, heads: list[str]) -> Any:
    """The whole transformers model, with `heads` side by side as its final layer if it has one."""
    if not heads or not (final := getattr(network, "classifier", None)):
        model = network.whole_model()
        if not network.generative:
            # With no labels, a classifier class of transformers gives no answer where it would give a random one.
            model.config.id2label, model.config.label2id = {}, {}
        return model
    parts = [network.heads.named(name).state_dict() for name in heads]
    joined: dict[str, Tensor] = {
        key: torch.cat([part[key] for part in parts]) for key in ("weight", "bias") if key in parts[0]
    }
    if not network.heads.with_bias and joined.pop("bias", torch.zeros(1)).any():
        raise InputError(
            f"The classifier of {network.source} has no bias, which this head needs. Use model.pooling=mean."
        )
    layer = nn.Linear(network.width, len(joined["weight"]), bias="bias" in joined)
    layer.load_state_dict(joined)
    model, labels = network.backbone, [label for name in heads for label in saved.sequence.head_labels[name]]
    model.set_submodule(final, layer)
    model.num_labels, model.config.id2label = len(labels), dict(enumerate(labels))
    model.config.label2id = {label: index for index, label in enumerate(labels)}
    model.config.problem_type = "single_label_classification"  # pipelines choose softmax by it
    return model


def _write_adapter(
    place: Path, folder: RunFolder, saved: AdapterFolder, network: Network | None, heads: list[str], tasks: list[Task]
) -> None:
    settings = read_adapter(saved.path).config  # all is read, so that a damaged one is not passed on
    for file in saved.path.iterdir():
        if file.name not in (MANIFEST_FILE, HEADS_FILE, LEARNER_FILE):
            (place / file.name).write_bytes(file.read_bytes())
    final = getattr(network, "classifier", None) if heads else None
    if not final and folder.base.exists():  # the adapter is of no use without the weights that only this run has
        (place / folder.base.name).write_bytes(folder.base.read_bytes())
    if not isinstance(network, HubNetwork):
        return
    settings |= {"base_model_name_or_path": network.source, **peft_task(network, with_classifier=bool(final))}
    if final:
        settings["modules_to_save"] = _write_classifier(place, saved, network, heads, final)
    (place / CONFIG_FILE).write_text(to_json(settings))
    if isinstance(network, LanguageNetwork):
        model = network.whole_model()
        generation_settings.apply(model, network, tasks)
        model.generation_config.save_pretrained(place)
    _write_preprocessing(place, network)


def _write_classifier(
    place: Path, saved: AdapterFolder, network: HubNetwork, heads: list[str], final: str
) -> list[str]:
    """Add the classifier whose last layer is `final` to the adapter's tensors. Returns the modules that it replaces."""
    model = _classifier(network, saved, heads)
    top = final.partition(".")[0]
    whole = sorted({top} | {name.rpartition(".")[0] for name in network.made or () if not name.startswith(f"{top}.")})
    for path in lora_layers(model):
        if f"{path}.".startswith(tuple(f"{name}." for name in whole)):
            raise InputError(
                f"{path} is both adapted and part of the classifier, which PEFT cannot load. Add --merged."
            )
    tensors = read_tensors(saved.path / WEIGHTS_FILE)
    for name in whole:
        tensors |= model.get_submodule(name).state_dict(prefix=f"base_model.model.{name}.")
    (place / WEIGHTS_FILE).write_bytes(flat_bytes(tensors))
    # The label names, and the padding id that a causal classifier needs. Not beside the adapter, where
    # transformers would take it for a sign of a whole model.
    model.config.save_pretrained(place / "classifier")
    if version("transformers").startswith("5.17."):
        warn(
            "transformers 5.17's from_pretrained gives any adapter's classifier random weights. "
            "Load this one with PeftModel.from_pretrained, or export it with --merged."
        )
    return whole


def _write_merged(
    place: Path, network: Network, saved: AdapterFolder, heads: list[str], tasks: list[Task], adapter: Adapter
) -> None:
    """Write the merged model in float32, since bfloat16 would round much of a small update away."""
    network.float()
    added = {t: name for name, t in network.state_dict(keep_vars=True).items() if name in network.lineage.added}
    merge_layers(network.backbone)
    remove(network.backbone)
    with torch.no_grad():
        adapter.merge(network.backbone)
    if left := [added[tensor] for tensor in network.state_dict(keep_vars=True).values() if tensor in added]:
        raise InputError(f"{left[0]} has no place in the base model. Give {type(adapter).__name__} a merge method.")
    if isinstance(network, MLPNetwork):
        network.fold_standardisation()
    if not isinstance(network, HubNetwork):
        (place / "model.safetensors").write_bytes(flat_bytes(network.backbone.state_dict()))
        return
    network.number_blocks_in_order()
    model = _classifier(network, saved, heads)
    for part in model.modules():
        if hasattr(getattr(part, "config", None), "dtype"):
            part.config.dtype = torch.float32  # which is the one that `from_pretrained` loads it in
    if isinstance(network, LanguageNetwork):
        generation_settings.apply(model, network, tasks)
    with quiet_transformers():
        nn.Module.float(model).save_pretrained(place)  # with the parts that the run had set aside
    _write_preprocessing(place, network)


def _write_preprocessing(place: Path, network: HubNetwork) -> None:
    if network.tokenizer is None:
        network.processor.save_pretrained(place)
        return
    if network.tokenizer.pad_token is None:
        network.tokenizer.pad_token = network.tokenizer.convert_ids_to_tokens(network.text.pad_id)
    network.tokenizer.chat_template = network.text.chat_template or network.tokenizer.chat_template
    # A batch must be padded so that each row comes out as it does alone.
    side = "left" if network.generative and not network.text.encoder_decoder else "right"
    network.tokenizer.padding_side = network.tokenizer.init_kwargs["padding_side"] = side
    if not network.generative:
        network.tokenizer.model_max_length = network.text.max_length
    network.tokenizer.save_pretrained(place)
