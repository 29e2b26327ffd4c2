"""The heads and the manifest that go with an exported adapter or merged model, for perdure and for use by hand."""

from dataclasses import replace
from pathlib import Path

from torch.nn import functional as F

from perdure.checkpointing.tensor_tree import flat_bytes
from perdure.exporting.source import ExportSource
from perdure.heads.base import CosineHead
from perdure.heads.closed_form import ClosedFormHead
from perdure.heads.fitted import is_fitted, is_temporary
from perdure.lora.peft_reader import read_tensors
from perdure.storage.folder import HEADS_FILE
from perdure.storage.manifest import MANIFEST_FILE


def write_heads(place: Path, source: ExportSource) -> None:
    saved, task, kind = source.saved, source.task, source.config.head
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


def note_on_features(source: ExportSource) -> str:
    """What to tell the user of an export that has its heads only as tensors."""
    note = f"It is a feature extractor and not a classifier: its heads are only tensors in {HEADS_FILE}."
    if source.features_only or not source.has_labels:
        return note
    choice = "" if source.is_one_classifier else f" and --task: {', '.join(task.name for task in source.tasks)}"
    return f"{note} For a classifier that works without perdure, export with --onnx{choice}."
