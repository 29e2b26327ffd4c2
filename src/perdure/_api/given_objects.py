"""The overrides that stand for `tasks=`, `model=` and `callbacks=`, once those objects are stored."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from perdure.benchmarks import stored_tasks
from perdure.benchmarks.objects import kind_of_input
from perdure.building import callback_objects
from perdure.configuration.loader import parse_overrides
from perdure.configuration.quoting import literal
from perdure.data.reading.columns import COLUMN_KEYS, Columns
from perdure.models import storing
from perdure.storage.folder import DEFAULT_PARENT, check_unused
from perdure.storage.objects import OBJECTS, store
from perdure.system.errors import InputError

_REPLACED_KEYS = {
    "tasks": ("benchmark", "benchmark.path"),
    "model": ("model", "model.name"),
    "callbacks": ("callbacks",),
}


@contextmanager
def with_objects(overrides: list[str], tasks: Any, model: Any, callbacks: Any) -> Iterator[list[str]]:
    """`overrides`, which must be quoted, after those that name the objects. An object that is None is not given."""
    given: dict[str, Any] = {
        one.key_or_group: None if one.is_sweep_override() else one.value() for one in parse_overrides(overrides)
    }
    for argument, value in (("tasks", tasks), ("model", model), ("callbacks", callbacks)):
        if value is not None and (keys := [key for key in _REPLACED_KEYS[argument] if key in given]):
            raise InputError(f"The argument {argument} and the override {keys[0]}=… both choose that. Give only one.")
    place, lines, inputs = _place(given.get("out")), [], None
    if tasks is not None:
        folder = store(place, partial(stored_tasks.write, tasks))
        columns = {
            role: name for role, key in COLUMN_KEYS.items() if (name := given.get(f"benchmark.{key}")) is not None
        }
        if isinstance(columns.get("label"), list):
            columns["labels"] = tuple(columns.pop("label"))
        if given.get("benchmark.feature_columns") is None:  # for which the model is chosen as for a file
            inputs = kind_of_input(folder, Columns(**columns, group=given.get("benchmark.task_column")))
        lines += ["benchmark=objects", f"benchmark.path={literal(str(folder))}"]
    if model is not None:
        lines += _of_the_model(model, inputs, place, given)
    elif inputs is not None and not given.keys() & {"experiment", "init_from", "sweep"}:
        lines += _default_model(inputs, given)
    with nullcontext(None) if callbacks is None else callback_objects.lent(callbacks, place) as entries:
        yield [*lines, *([f"callbacks={literal(entries)}"] if entries else []), *overrides]


def _place(out: Any) -> Path:
    """Beside the output folder, so that the runs of one study share their objects and are moved with them."""
    if out is None:
        return DEFAULT_PARENT.absolute() / OBJECTS
    fixed, interpolation, _ = str(out).partition("${")
    path = Path(fixed + interpolation).expanduser().absolute()
    if not interpolation:
        check_unused(path)  # before anything is written
    return path.parent / OBJECTS


def _default_model(inputs: str, given: Mapping[str, Any]) -> Sequence[str]:
    if inputs == "images" and given.get("model", "hf") == "hf" and "model.name" not in given:
        return ["model.name=auto"]
    if inputs != "numbers" or given.get("model", "mlp") != "mlp":
        return []
    # A new MLP has learned nothing that an adapter could build on.
    chooses_adapter = any(key.partition(".")[0] == "adapter" for key in given)
    return [*([] if "model" in given else ["model=mlp"]), *([] if chooses_adapter else ["adapter=none"])]


def _of_the_model(model: Any, inputs: str | None, place: Path, given: Mapping[str, Any]) -> list[str]:
    module, preprocessor = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
    if not isinstance(module, nn.Module):
        raise InputError(
            f"model must be an nn.Module, and is a {type(module).__name__}. For a model on the hub or in a folder, "
            "give the override model.name=…."
        )
    if storing.is_of_transformers(module) and inputs != "numbers":
        transformer: Any = module
        inputs = inputs or ("images" if transformer.main_input_name == "pixel_values" else "text")
        folder = store(place, partial(storing.write_transformer, module, preprocessor, inputs))
        has_no_words = not transformer.can_generate() and "model.head" not in given
        return ["model=hf", f"model.name={literal(str(folder))}", *(["model.head=linear"] if has_no_words else [])]
    if preprocessor is not None:
        raise InputError(
            "A tokenizer or an image processor is for a transformers model on texts or images. Leave it out."
        )
    folder = store(place, partial(storing.write_module, module))
    return ["model=module", f"model.name={literal(str(folder))}", "model.trust_remote_code=true"]
