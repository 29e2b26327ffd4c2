"""An adapter's folder: the trained weights, and in `perdure.json` all else that it takes to use them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from perdure.errors import InputError
from perdure.experiment.parts import Parts
from perdure.lora import lora_layers, peft_format
from perdure.lora.peft_reader import read_tensors
from perdure.methods.base import Method
from perdure.models.network import DataShape, Network
from perdure.results.files import read_versioned, to_json, write_folder
from perdure.tasks.sequence import Task, TaskSequence
from perdure.training.state import load_weights
from perdure.training.tensor_tree import flat_bytes

FORMAT = 1
ABOUT_FILE = "perdure.json"
HEADS_FILE = "heads.safetensors"
BACKBONE_FILE = "backbone.safetensors"


def save(path: Path, parts: Parts, begun: int, method: Method) -> None:
    network, sequence = parts.network, parts.sequence
    tensors = {f"{name}.safetensors": content for name, content in method.artifacts().items()}
    files: dict[str, bytes | str] = {}
    if lora_layers(network):
        config, tensors[peft_format.WEIGHTS_FILE] = peft_format.peft_adapter(network.backbone, network.source)
        files[peft_format.CONFIG_FILE] = to_json(config)
    else:
        tensors[BACKBONE_FILE] = network.backbone.state_dict()
    tensors[HEADS_FILE] = network.heads.state_dict()
    files |= {name: flat_bytes(content) for name, content in tensors.items() if content}
    heads = [
        {"name": name, "tensors": None if network.has_output else str(index), "labels": sequence.head_labels[name]}
        for index, name in enumerate(sequence.heads(begun))
    ]
    about = {
        "format": FORMAT,
        "after": sequence.tasks[begun - 1].name,
        "adapter_per_task": method.adapter_per_task,
        "scenario": sequence.scenario,
        "heads": heads,
        "tasks": [task.description() for task in sequence.tasks[:begun]],
        "shape": asdict(parts.shape),
        "base": parts.base_fingerprint,
        "beyond_peft": parts.beyond_peft,
    }
    write_folder(path, files | {ABOUT_FILE: to_json(about)})


@dataclass
class About:
    """The content of `perdure.json`."""

    folder: Path
    content: dict[str, Any]
    sequence: TaskSequence  # of the tasks learned so far, without rows
    shape: DataShape

    @classmethod
    def read(cls, folder: Path) -> "About":
        content = read_versioned(folder / ABOUT_FILE, FORMAT)
        try:
            heads = {head["name"]: head["labels"] for head in content["heads"]}
            sequence = TaskSequence([Task.described(task) for task in content["tasks"]], heads, content["scenario"])
            return cls(folder, content, sequence, DataShape(**content["shape"]))
        except (KeyError, TypeError) as error:
            raise InputError(f"{folder / ABOUT_FILE} is damaged, or holds an unknown kind of task: {error}.") from None

    def load_heads(self, network: Network) -> None:
        stored = read_tensors(self.folder / HEADS_FILE) if any(h["tensors"] for h in self.content["heads"]) else {}
        for head in self.content["heads"]:
            if head["tensors"] is not None:
                network.add_head(head["name"], len(head["labels"]))
                prefix = f"{head['tensors']}."
                own = {key.removeprefix(prefix): tensor for key, tensor in stored.items() if key.startswith(prefix)}
                load_weights(network.head(head["name"]).state_dict(), own)
