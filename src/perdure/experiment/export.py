"""A run's model in forms that work without perdure: a PEFT adapter, or a whole Hugging Face model."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from perdure.errors import InputError, suggest
from perdure.experiment import trained
from perdure.experiment.adapter_folder import About
from perdure.experiment.config import RunConfig
from perdure.lora import lora_layers
from perdure.lora.inject import check_mergeable, remove
from perdure.lora.peft_format import CONFIG_FILE, WEIGHTS_FILE
from perdure.lora.peft_reader import read_adapter, read_tensors
from perdure.models.hf import quiet_transformers
from perdure.models.hf_network import HubNetwork
from perdure.models.network import Network
from perdure.results.files import cannot_write, to_json
from perdure.results.folder import ABOUT_FILE, BACKBONE_FILE, HEADS_FILE, LEARNER_FILE, RunFolder, check_unused
from perdure.training.tensor_tree import flat_bytes
from perdure.warning_log import warn


def export(folder: RunFolder, config: RunConfig, out: Path, after: str | None, task: str | None, merged: bool) -> None:
    """`out` appears whole or not at all."""
    check_unused(out)
    about = About.read(trained.adapter_after(folder, after))
    if about.content["adapter_per_task"] and len(about.sequence.tasks) > 1:
        names = [known.name for known in about.sequence.tasks]
        if (task or after) not in names:
            raise InputError(f"Each task has its own adapter, so name one with --task: {', '.join(names)}.")
        task = after = task or after
        about = About.read(trained.adapter_after(folder, after))
    if not merged and about.content["scales"] and not about.content["growth"]:
        changed = about.content["changed_base"][0].removeprefix("backbone.")
        raise InputError(f"This run also changed the base's {changed}, which an adapter would drop. Add --merged.")
    if not merged and about.content["scales"]:
        raise InputError("This model has grown, and an adapter would drop its new weights. Add --merged.")
    if not merged and (about.folder / BACKBONE_FILE).exists():
        raise InputError("This run trained all weights, so it has no adapter. Add --merged.")
    if not merged and about.content["beyond_peft"]:
        raise InputError(f"PEFT cannot apply LoRA to {about.content['beyond_peft'][0]}. Add --merged.")
    heads = _chosen_heads(about, task)
    native = getattr(config.model, "pooling", None) == "native"
    config.trainer.precision = "32-true"  # a merged model is exact, whatever the run computed in
    network = trained.load(folder, config, after).network if merged or native else None
    if heads and not native and task is not None:
        warn("transformers' classifiers pool in their own way. To export one, train with model.pooling=native.")

    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as scratch:
            partial = Path(scratch, "export")
            partial.mkdir()
            _write_heads(partial, about, task)
            if network is not None and merged:
                _write_merged(partial, network, about, heads)
            else:
                _write_adapter(partial, folder, about, network, heads)
            partial.replace(out)
    except OSError as error:
        raise cannot_write(out, error) from None


def _chosen_heads(about: About, task: str | None) -> list[str]:
    """The heads that make one classifier: all that there are, unless each task has its own."""
    sequence = about.sequence
    names = [known.name for known in sequence.tasks]
    if task is not None and task not in (*names, *sequence.head_labels):
        raise InputError(f"--task {task} is not one of the tasks learned. {suggest(task, names)}")
    if sequence.scenario != "task" or len(sequence.head_labels) <= 1:
        return list(sequence.head_labels)
    return [] if task is None else [task]


def _write_heads(place: Path, about: About, task: str | None) -> None:
    content = dict(about.content)
    if task is not None and content["scenario"] == "task" and content["heads"]:
        content |= {key: [item for item in content[key] if item["name"] == task] for key in ("heads", "tasks")}
    (place / ABOUT_FILE).write_text(to_json(content))
    if kept := tuple(f"{head['tensors']}." for head in content["heads"] if head["tensors"] is not None):
        tensors = read_tensors(about.folder / HEADS_FILE)
        (place / HEADS_FILE).write_bytes(flat_bytes({k: v for k, v in tensors.items() if k.startswith(kept)}))


def _classifier(network: HubNetwork, about: About, heads: list[str]) -> Any:
    """The whole transformers model, with `heads` side by side as its final layer if it has one."""
    if not heads or not getattr(network, "classifier", None):
        return network.whole_model()
    parts = [network.head(name).state_dict() for name in heads]
    joined = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
    layer = nn.Linear(network.width, len(joined["weight"]), bias="bias" in joined)
    layer.load_state_dict(joined)
    return network.whole_model(layer, [label for name in heads for label in about.sequence.head_labels[name]])


def _write_adapter(place: Path, folder: RunFolder, about: About, network: Network | None, heads: list[str]) -> None:
    read_adapter(about.folder)  # so that a damaged one is not passed on
    for file in about.folder.iterdir():
        if file.name not in (ABOUT_FILE, HEADS_FILE, LEARNER_FILE):
            (place / file.name).write_bytes(file.read_bytes())
    final = getattr(network, "classifier", None)
    if not (isinstance(network, HubNetwork) and final and heads):
        if folder.base.exists():  # the adapter is of no use without the weights that only this run has
            (place / folder.base.name).write_bytes(folder.base.read_bytes())
        return

    model = _classifier(network, about, heads)
    top = final.partition(".")[0]
    saved = sorted({top} | {name.rpartition(".")[0] for name in network.made or () if not name.startswith(f"{top}.")})
    for path in lora_layers(model):
        if f"{path}.".startswith(tuple(f"{name}." for name in saved)):
            raise InputError(
                f"{path} is both adapted and part of the classifier, which PEFT cannot load. Add --merged."
            )
    tensors = read_tensors(about.folder / WEIGHTS_FILE)
    for name in saved:
        tensors |= model.get_submodule(name).state_dict(prefix=f"base_model.model.{name}.")
    settings = json.loads((about.folder / CONFIG_FILE).read_text())
    task_type = "SEQ_CLS" if network.tokenizer is not None else None
    (place / CONFIG_FILE).write_text(to_json(settings | {"task_type": task_type, "modules_to_save": saved}))
    (place / WEIGHTS_FILE).write_bytes(flat_bytes(tensors))
    # The label names, and the padding id that a causal classifier needs. Not beside the adapter, where
    # transformers would take it for a sign of a whole model.
    model.config.save_pretrained(place / "classifier")
    _write_preprocessing(place, network)


def _write_merged(place: Path, network: Network, about: About, heads: list[str]) -> None:
    check_mergeable(network.backbone)
    for layer in lora_layers(network.backbone).values():
        layer.merge()
    remove(network.backbone)
    if not isinstance(network, HubNetwork):
        (place / "model.safetensors").write_bytes(flat_bytes(network.backbone.state_dict()))
        return
    with quiet_transformers():
        _classifier(network, about, heads).save_pretrained(place)
    _write_preprocessing(place, network)


def _write_preprocessing(place: Path, network: HubNetwork) -> None:
    if network.tokenizer is None:
        network.processor.save_pretrained(place)
        return
    if network.tokenizer.pad_token is None:
        network.tokenizer.pad_token = network.tokenizer.convert_ids_to_tokens(network.pad_id)
    network.tokenizer.save_pretrained(place)
