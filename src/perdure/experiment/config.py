"""The root of the config schema: resolved settings become typed, checked components.

Each config group's YAML names a dataclass with `_target_`. Its fields are the group's schema, and its
`__post_init__` refuses impossible values.
"""

import dataclasses
import importlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_type_hints

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from perdure.errors import InputError, suggest
from perdure.growth.callback import Growth
from perdure.lora.config import Adapter
from perdure.methods.base import Method
from perdure.models.network import Model
from perdure.tasks.benchmark import Benchmark
from perdure.training.checkpoints import Checkpointing
from perdure.training.guard_callback import GuardCallback
from perdure.training.hardware import Hardware
from perdure.training.module import Training
from perdure.training.optimizers import Optimizer
from perdure.training.schedules import Schedule


@dataclass
class RunConfig:
    """Callbacks carry state, so one `RunConfig` serves one run."""

    benchmark: Benchmark
    model: Model
    adapter: Adapter
    method: Method
    growth: Growth
    guard: GuardCallback
    optimizer: Optimizer
    schedule: Schedule
    train: Training
    trainer: Hardware
    checkpoint: Checkpointing
    seed: int = 0
    out: str | None = None
    data_dir: str | None = None
    init_from: str | None = None
    #: The benchmarks of the runs that `init_from` continues, oldest first.
    earlier: list[Benchmark] = field(default_factory=list)
    #: The option chosen in each config group.
    choices: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.schedule.check(self.optimizer.lr)

    @property
    def data_path(self) -> Path | None:
        return None if self.data_dir is None else Path(self.data_dir)


@dataclass
class _Scalars:
    seed: int = 0
    out: str | None = None
    data_dir: str | None = None
    init_from: str | None = None


def parse(settings: Mapping[str, Any]) -> RunConfig:
    """Raises InputError, naming the key, for anything unknown, mistyped or impossible."""
    kinds = get_type_hints(RunConfig)
    for key in settings.keys() - kinds.keys():
        raise InputError(f"There is no config key '{key}'. {suggest(key, kinds)}")
    scalars = _typed("", _Scalars, {key: settings[key] for key in settings.keys() & get_type_hints(_Scalars)})
    sections = {
        item.name: _component(item.name, kinds[item.name], settings.get(item.name))
        for item in dataclasses.fields(RunConfig)
        if item.default is dataclasses.MISSING and item.default_factory is dataclasses.MISSING
    }
    earlier = [_component("earlier", Benchmark, values) for values in settings.get("earlier", ())]
    return RunConfig(**sections, **vars(scalars), earlier=earlier, choices=dict(settings.get("choices", {})))


def _component(key: str, kind: type, values: Any) -> Any:
    if not isinstance(values, Mapping):
        raise InputError(f"'{key}' must be a section of settings, but it is {values!r}.")
    fields = dict(values)
    if "_target_" in fields:
        return _typed(f"{key}.", _locate(key, fields.pop("_target_"), kind), fields)
    if inspect.isabstract(kind) or not dataclasses.is_dataclass(kind):
        raise InputError(
            f"'{key}' has no _target_. Choose an option with {key}=NAME; `perdure list` shows them."
        )
    return _typed(f"{key}.", kind, fields)


def _locate(key: str, target: str, kind: type) -> type:
    module, _, name = str(target).rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{key}._target_={target} cannot be imported: {error}. Is it on PYTHONPATH?"
        ) from None
    if not (isinstance(found, type) and issubclass(found, kind) and dataclasses.is_dataclass(found)):
        raise InputError(
            f"{key}._target_={target} must be a dataclass that extends {kind.__module__}.{kind.__name__}."
        )
    return found


def _typed(prefix: str, schema: type, values: dict[str, Any]) -> Any:
    names = [item.name for item in dataclasses.fields(schema)]
    node = OmegaConf.structured(schema)
    for name, value in values.items():
        if name not in names:
            raise InputError(f"There is no config key '{prefix}{name}'. {suggest(name, names)}".strip())
        try:
            node[name] = value
        except OmegaConfBaseException:
            wanted = inspect.formatannotation(get_type_hints(schema)[name]).replace("None", "null")
            raise InputError(f"{prefix}{name}={value} is not valid: it must be of type {wanted}.") from None
    for name in OmegaConf.missing_keys(node):
        raise InputError(f"{prefix}{name} has no value. Set it.")
    checked: Any = OmegaConf.to_container(node)
    return schema(**checked)
