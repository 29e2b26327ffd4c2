"""The heads and task descriptions of merged adapters: all are kept, and a head that inputs share is averaged."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from perdure.merging.inputs import MergeInput
from perdure.merging.rules import mean
from perdure.storage.manifest import MANIFEST_FILE, AdapterManifest, HeadEntry
from perdure.system.errors import InputError


def merged_manifest(
    inputs: Sequence[MergeInput], weights: Sequence[float]
) -> tuple[AdapterManifest | None, dict[str, Tensor]]:
    """The contents of `perdure.json` and `heads.safetensors`. There are none if perdure wrote no input."""
    described = [(one, one.manifest, weight) for one, weight in zip(inputs, weights, strict=True) if one.manifest]
    try:
        return _merged(described) if described else (None, {})
    except (KeyError, TypeError) as error:
        raise InputError(f"An adapter's {MANIFEST_FILE} is damaged: {type(error).__name__} {error}.") from None


def _merged(
    described: Sequence[tuple[MergeInput, AdapterManifest, float]],
) -> tuple[AdapterManifest, dict[str, Tensor]]:
    first, manifest, _ = described[0]
    holders: dict[str, list[tuple[MergeInput, HeadEntry, float]]] = {}
    tasks: dict[str, Any] = {}
    for one, own, weight in described:
        if own.scenario != manifest.scenario:
            raise InputError(
                f"{first.folder} is for scenario={manifest.scenario} and {one.folder} for scenario={own.scenario}, "
                "so no one model has the heads of both."
            )
        for head in own.heads:
            holders.setdefault(head.name, []).append((one, head, weight))
        for task in own.tasks:
            if tasks.setdefault(task["name"], task)["transform"] != task["transform"]:
                raise InputError(f"{one.folder} permutes or turns the rows of '{task['name']}' unlike the others.")

    heads: list[HeadEntry] = []
    tensors = {}
    for index, (name, found) in enumerate(holders.items()):
        owner, head, _ = found[0]
        for one, other, _ in found:
            if other.labels != head.labels:
                raise InputError(
                    f"The head '{name}' has other labels in {one.folder} than in {owner.folder}, so they cannot be "
                    "averaged. Train different tasks under different names, with benchmark.scenario=task."
                )
        heads.append(replace(head, tensors=None if head.tensors is None else str(index)))
        if head.tensors is not None:
            own_tensors = [one.head(other) for one, other, _ in found]
            if len({repr({key: t.shape for key, t in own.items()}) for own in own_tensors}) > 1:
                raise InputError(f"The head '{name}' has different shapes in the adapters that share it.")
            for key in own_tensors[0]:
                tensors[f"{index}.{key}"] = mean([own[key] for own in own_tensors], [weight for *_, weight in found])
    labels = [label for head in heads for label in head.labels]
    if manifest.scenario == "class" and len(set(labels)) < len(labels):
        raise InputError("Two heads have a class in common, which scenario=class cannot tell apart.")
    beyond_peft = sorted({path for _, own, _ in described for path in own.beyond_peft})
    merged = replace(manifest, heads=heads, tasks=list(tasks.values()), beyond_peft=beyond_peft)
    return replace(merged, after=list(tasks)[-1], adapter_per_task=False), tensors
