"""An adapter's folder: the trained weights, and in `perdure.json` all else that it takes to use them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from perdure.errors import InputError
from perdure.experiment.parts import Parts
from perdure.growth import structure
from perdure.lora import LoRALayer, lora_layers, peft_format
from perdure.lora.inject import remove
from perdure.lora.peft_reader import read_tensors
from perdure.methods.base import Method
from perdure.models.network import DataShape, Network
from perdure.results.files import read_versioned, to_json, write_folder
from perdure.results.folder import ABOUT_FILE, ADAPTER_FORMAT, BACKBONE_FILE, HEADS_FILE
from perdure.tasks.sequence import Task, TaskSequence
from perdure.training.state import fit_adapters, frozen_names, load_weights, put_weights, trained_weights
from perdure.training.tensor_tree import flat_bytes

_BACKBONE = "backbone."


def save(path: Path, parts: Parts, begun: int, method: Method, more: Mapping[str, bytes] | None = None) -> None:
    network, sequence = parts.network, parts.sequence
    tensors = {f"{name}.safetensors": content for name, content in method.artifacts().items()}
    files: dict[str, bytes | str] = {}
    layers = lora_layers(network.backbone)
    trained = {name: tensor for name, tensor in trained_weights(network).items() if name.startswith(_BACKBONE)}
    beyond_an_adapter = bool(network.history or network.changed_base)
    if layers and not beyond_an_adapter:
        config, tensors[peft_format.WEIGHTS_FILE] = peft_format.peft_adapter(network.backbone, network.source)
        files[peft_format.CONFIG_FILE] = to_json(config)
    else:
        kept = {*trained, *(f"{_BACKBONE}{path}.lora_{factor}" for path in layers for factor in "AB")}
        whole = network.backbone.state_dict()
        tensors[BACKBONE_FILE] = {n: t for n, t in whole.items() if not layers or f"{_BACKBONE}{n}" in kept}
    tensors[HEADS_FILE] = network.heads.state_dict()
    files |= {name: flat_bytes(content) for name, content in tensors.items() if content}
    heads = [
        {
            "name": name,
            "tensors": None if network.has_output else str(network.head_names.index(name)),
            "labels": sequence.head_labels[name],
        }
        for name in sequence.heads(begun)
    ]
    about = {
        "format": ADAPTER_FORMAT,
        "after": sequence.tasks[begun - 1].name,
        "adapter_per_task": method.adapter_per_task,
        "scenario": sequence.scenario,
        "heads": heads,
        "tasks": [task.description() for task in sequence.tasks[:begun]],
        "shape": asdict(parts.shape),
        "growth": network.history,
        "scales": {path: layer.scale for path, layer in layers.items()} if beyond_an_adapter else {},
        "changed_base": sorted(network.changed_base) if layers else [],
        "base": parts.base_fingerprint,
        "beyond_peft": parts.beyond_peft,
    }
    write_folder(path, {**files, **(more or {}), ABOUT_FILE: to_json(about)})


@dataclass
class About:
    """The content of `perdure.json`."""

    folder: Path
    content: dict[str, Any]
    sequence: TaskSequence  # of the tasks learned so far, without rows
    shape: DataShape

    @classmethod
    def read(cls, folder: Path) -> "About":
        content = read_versioned(folder / ABOUT_FILE, ADAPTER_FORMAT)
        try:
            heads = {head["name"]: head["labels"] for head in content["heads"]}
            sequence = TaskSequence([Task.described(task) for task in content["tasks"]], heads, content["scenario"])
            return cls(folder, content, sequence, DataShape(**content["shape"]))
        except (KeyError, TypeError) as error:
            raise InputError(f"{folder / ABOUT_FILE} is damaged, or holds an unknown kind of task: {error}.") from None

    def load_backbone(self, network: Network) -> None:
        """From `BACKBONE_FILE`, which holds all weights, or all in which an adapted model differs from its base."""
        stored, backbone = read_tensors(self.folder / BACKBONE_FILE), network.backbone
        if scales := self.content["scales"]:
            remove(backbone)
            backbone.requires_grad_(False)
            for path, module in list(backbone.named_modules()):
                if path in scales:
                    backbone.set_submodule(path, LoRALayer(module, 1, scales[path]))
            network.frozen_base = frozen_names(network)
        structure.rebuild(network, self.content["growth"])
        fit_adapters(backbone, stored)
        network.changed_base = set(self.content.get("changed_base", ()))
        put_weights(network, {f"{_BACKBONE}{name}": tensor for name, tensor in stored.items()}, _BACKBONE)
        for path, layer in lora_layers(backbone).items():
            layer.scale = scales[path]

    def load_heads(self, network: Network) -> None:
        stored = read_tensors(self.folder / HEADS_FILE) if any(h["tensors"] for h in self.content["heads"]) else {}
        # In the order of their numbers, by which the Fisher and the moments know them.
        for head in sorted(self.content["heads"], key=lambda head: int(head["tensors"] or 0)):
            if head["tensors"] is not None:
                network.add_head(head["name"], len(head["labels"]))
                prefix = f"{head['tensors']}."
                own = {key.removeprefix(prefix): tensor for key, tensor in stored.items() if key.startswith(prefix)}
                load_weights(network.head(head["name"]).state_dict(), own)
