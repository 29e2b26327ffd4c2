"""Choosing which of a run's models is exported, and in which format."""

from dataclasses import dataclass
from pathlib import Path

from perdure.adapters.prompts import PromptAdapter
from perdure.building.config import RunConfig
from perdure.exporting import merged_model, onnx_model, peft_adapter
from perdure.exporting.source import ExportSource
from perdure.inference import loading
from perdure.state.adapter_folder import AdapterFolder
from perdure.storage.files import filling
from perdure.storage.folder import RunFolder, check_unused
from perdure.system.errors import InputError, suggest

#: Each writes into an empty folder, and returns what its user must know to load that, with {out} for the folder.
_WRITERS = {"adapter": peft_adapter.write, "merged": merged_model.write, "onnx": onnx_model.write}


@dataclass
class ExportRequest:
    out: Path
    format: str  # a key of _WRITERS
    after: str | None = None
    task: str | None = None
    features_only: bool = False


def export(folder: RunFolder, config: RunConfig, request: ExportRequest) -> str:
    """Write the model, whole or not at all. Returns what its user must know to load it, if anything."""
    check_unused(request.out)
    if isinstance(config.adapter, PromptAdapter) and request.format != "onnx":
        raise InputError(
            f"adapter={config.choices['adapter']} chooses prompts for each row, which neither PEFT nor transformers "
            "can do. Export it with --onnx."
        )
    config.trainer.precision = "32-true"
    source = _chosen_source(folder, config, request)
    with filling(request.out) as place:
        return _WRITERS[request.format](place, source).replace("{out}", str(request.out))


def _chosen_source(folder: RunFolder, config: RunConfig, request: ExportRequest) -> ExportSource:
    after, task = request.after, request.task
    saved = AdapterFolder.read(loading.adapter_after(folder, after))
    names = [known.name for known in saved.sequence.tasks]
    if saved.manifest.adapter_per_task and len(names) > 1:
        if config.method.router is not None and task is None:
            raise InputError(
                f"{config.method_name} chooses an adapter for each row, which neither PEFT nor transformers can do, "
                "nor one ONNX graph. Use the run with perdure.load or `perdure predict`. "
                f"Or export one task's adapter with --task: {', '.join(names)}."
            )
        if (task or after) not in names:
            raise InputError(f"Each task has its own adapter, so name one with --task: {', '.join(names)}.")
        task = after = task or after
        saved = AdapterFolder.read(loading.adapter_after(folder, after))
    if task is not None and task not in (*names, *saved.sequence.head_labels):
        raise InputError(f"--task {task} is not one of the tasks learned. {suggest(task, names)}")
    return ExportSource(folder, config, saved, after, task if task in names else None, request.features_only)
