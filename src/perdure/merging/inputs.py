"""The adapters that are to be merged: read, and checked against each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import safetensors
from torch import Tensor

from perdure.lora.peft_reader import StoredAdapter, read_adapter, read_tensors
from perdure.merging.importance import importance
from perdure.merging.rules import Importance
from perdure.storage.folder import BACKBONE_FILE, FISHER_FILE, HEADS_FILE, RunFolder
from perdure.storage.manifest import MANIFEST_FILE, AdapterManifest, HeadEntry
from perdure.system.errors import InputError


@dataclass
class MergeInput:
    folder: Path
    adapter: StoredAdapter
    manifest: AdapterManifest | None  # if perdure wrote it
    prefix: str = ""  # what its paths lacked, where another input was made on a class that wraps the same model

    @classmethod
    def read(cls, place: Path) -> "MergeInput":
        if RunFolder(place).config.is_file() and RunFolder(place).adapters.is_dir():
            raise InputError(f"{place} is a run. Name one of the folders in {RunFolder(place).adapters}.")
        if (place / BACKBONE_FILE).is_file():
            raise InputError(f"{place} is of a grown model, or of another adapter than LoRA. Only LoRA is merged.")
        adapter, folder = read_adapter(place), place if place.is_dir() else place.parent
        manifest = AdapterManifest.read(folder) if (folder / MANIFEST_FILE).exists() else None
        return cls(folder, adapter, manifest)

    def add_prefix(self, prefix: str) -> None:
        """Name its modules and tensors as the class that wraps its model does."""
        self.prefix, own = prefix, self.adapter
        own.updates = {prefix + path: update for path, update in own.updates.items()}
        own.kernels = {prefix + path: kernel for path, kernel in own.kernels.items()}
        own.others = {prefix + name: tensor for name, tensor in own.others.items()}

    def head(self, described: HeadEntry) -> dict[str, Tensor]:
        start, stored = f"{described.tensors}.", read_tensors(self.folder / HEADS_FILE)
        tensors = {key.removeprefix(start): tensor for key, tensor in stored.items() if key.startswith(start)}
        if not tensors:
            raise InputError(f"{self.folder / HEADS_FILE} lacks the head '{described.name}'.")
        return tensors

    def importance(self, path: str) -> Importance | None:
        """Read one module's Fisher. They are not read together, as a product Fisher is as large as the base model."""
        file, own = self.folder / FISHER_FILE, path.removeprefix(self.prefix)
        if not file.exists():
            raise InputError(
                f"{self.folder} has no {FISHER_FILE}. Train it with an EWC method, or with method=separate "
                "method.fisher=true; or merge by another method."
            )
        if (update := self.adapter.updates.get(path)) is None:
            return None
        try:
            with safetensors.safe_open(file, "pt") as stored:
                return importance(set(stored.keys()), stored.get_tensor, f"backbone.{own}", update, file)
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(f"{file} is damaged ({error}).") from None


def read_inputs(places: Sequence[Path]) -> list[MergeInput]:
    inputs = [MergeInput.read(place) for place in places]
    prefixes = [next(filter(None, (_missing_prefix(one, other) for other in inputs)), "") for one in inputs]
    for one, prefix in zip(inputs, prefixes, strict=True):
        one.add_prefix(prefix)
    for first, second in combinations(inputs, 2):
        _check_same_base(first, second)
        ours, theirs = _shapes(first), _shapes(second)
        for name in sorted(ours.keys() & theirs.keys()):
            if ours[name] != theirs[name]:
                raise InputError(
                    f"{name} is {ours[name]} in {first.folder} and {theirs[name]} in {second.folder}. "
                    "They were made for different models."
                )
    return inputs


def _missing_prefix(one: MergeInput, other: MergeInput) -> str:
    """What `one`'s paths lack to match `other`'s, as BertModel's "encoder…" lacks a classifier's "bert."."""
    roots = {path.partition(".")[0] for path in one.adapter.updates}
    starts = [[*path.split("."), ""][:2] for path in other.adapter.updates]
    if any(first in roots for first, _ in starts):
        return ""
    return next((f"{first}." for first, second in starts if second in roots and not second.isdigit()), "")


def _shapes(one: MergeInput) -> dict[str, str]:
    shapes = {path: f"{len(update.b)}×{update.a.shape[1]}" for path, update in one.adapter.updates.items()}
    return shapes | {name: "×".join(map(str, tensor.shape)) for name, tensor in one.adapter.others.items()}


def _check_same_base(first: MergeInput, second: MergeInput) -> None:
    """Refuse adapters of different bases: by their fingerprints if both have one, and otherwise by their names."""
    both = f"{first.folder} and {second.folder}"
    if first.manifest and second.manifest:
        if first.manifest.base != second.manifest.base:
            raise InputError(f"{both} were trained on different base models, so their updates do not add up.")
        if any(first.manifest.shape.get(key) != second.manifest.shape.get(key) for key in ("standardisation", "table")):
            raise InputError(f"{both} standardise their columns differently, so their updates do not add up.")
        return
    for field in ("base_model_name_or_path", "revision"):
        ours, theirs = (str(one.adapter.config.get(field) or "").rstrip("/") for one in (first, second))
        if ours and theirs and ours != theirs:
            raise InputError(
                f"{both} were trained on different base models: {ours} and {theirs}. "
                f"If those are the same weights, give both the same {field} in adapter_config.json."
            )
