"""A run's settings: plain, resolved values that mean the same in any process and any working folder."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from perdure.configuration import inherit, user_settings
from perdure.configuration.loader import COMPONENT_GROUPS, parse_overrides
from perdure.configuration.old_rules import refuse_old_rules
from perdure.configuration.quoting import PATH_KEYS, quoted
from perdure.settings import task_keys
from perdure.settings.combinations import member_sections
from perdure.settings.moved import rename_targets
from perdure.storage.folder import RunFolder
from perdure.storage.objects import found_near
from perdure.system.errors import InputError, suggest

# What may change when a run is resumed: where things are, and what it runs on. Nothing that it would learn from.
RELOCATABLE = (*(key for key in PATH_KEYS if key != "out"), "method.self_distill.path")
_OPERATIONAL = (
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.workers",
    "trainer.strategy",
    "checkpoint.every_n_steps",
)
# They trade memory for time, and change no result beyond rounding.
_ECONOMIES = ("train.eval_batch_size", "train.cache_prefix", "model.gradient_checkpointing")
_OF_THE_TRACKER = ("tracker.mode", "tracker.tags", "tracker.artifact", "tracker.wait_seconds")
CHANGEABLE = (
    *(*RELOCATABLE, *_OPERATIONAL, *_ECONOMIES, *_OF_THE_TRACKER),
    *("checkpoint.every_seconds", "train.max_seconds"),
)


def new_run(config: DictConfig) -> dict[str, Any]:
    """The settings of a single run that starts now, and repeats no stored one."""
    settings = resolve(config)
    refuse_old_rules(settings)
    return settings


def resolve(config: DictConfig, for_a_run: bool = True, in_a_sweep: bool = False) -> dict[str, Any]:
    for line in cast(list[str], OmegaConf.to_container(config.hydra.overrides.task)):
        if for_a_run and line.lstrip("+").startswith("online."):
            raise InputError(f"{line} is for `perdure adapt`, and a run would ignore it.")
    given = list(config.hydra.runtime.given)
    with hydra_values(config):
        settings = _values_of(config)
        if settings.get("out") is None and config.hydra.run.dir != ".":
            settings["out"] = config.hydra.run.dir
        ignored = user_settings.ignored(config, given, in_a_sweep, lambda: _values_of(config))
    chosen = config.hydra.runtime.choices
    settings["choices"] = {group: chosen.get(group) for group in ("experiment", *COMPONENT_GROUPS)}
    if chosen.get("preset"):
        settings["choices"]["preset"] = chosen["preset"]
    settings["per_task"] = task_keys.nested(settings.get("per_task"))
    rename_targets(settings)
    _make_paths_absolute(settings)
    if settings.get("init_from") is not None:
        ignored |= inherit.add_history(settings, given)
    of_the_run = [key for key in given if not key.startswith(("hydra", "tuned.")) and key not in (*chosen, "out")]
    settings["user_settings"] = {"given": sorted(of_the_run), "ignored": ignored}
    return settings


@contextmanager
def hydra_values(config: DictConfig) -> Iterator[None]:
    """Within it `${hydra:…}` reads `config`, or inside another Hydra app that app's. Errors name their key."""
    shared: Any = HydraConfig.instance()
    outer = shared.cfg
    shared.cfg = outer or config
    try:
        yield
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key} cannot be resolved: {str(error).splitlines()[0]}") from None
    finally:
        shared.cfg = outer


def _values_of(config: DictConfig) -> dict[str, Any]:
    values = {str(key): config[key] for key in config if key not in ("hydra", "tuned", "online")}
    return {
        name: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if OmegaConf.is_config(value)
        else value
        for name, value in values.items()
    }


def stored(folder: RunFolder, changes: list[str], trust: bool) -> dict[str, Any]:
    """The settings that a run was started with, and the `changes` that resuming allows."""
    settings = folder.read_config()
    if not trust:
        check_shipped(settings, folder.config)
    for override in parse_overrides(quoted(changes)):
        key = override.key_or_group
        section, name = _slot(settings, key)
        if key not in CHANGEABLE or name not in section or override.is_sweep_override():
            usable = [known for known in CHANGEABLE if _slot(settings, known)[1] in _slot(settings, known)[0]]
            raise InputError(
                f"{override.input_line} cannot be applied to a run that has begun. {suggest(key, usable)}".strip()
                + " To train again with another setting, use `perdure rerun`."
            )
        if key in _ECONOMIES and section[name] != override.value():
            _check_changes_no_result(key, settings, folder)
            # So that a comparison still counts the run among the other seeds of its setting.
            settings.setdefault("user_settings", {}).setdefault("began_with", {}).setdefault(key, section[name])
        section[name] = override.value()
    _make_paths_absolute(settings)
    _follow_moved_objects(settings, folder.path)
    return settings


def _check_changes_no_result(key: str, settings: dict[str, Any], folder: RunFolder) -> None:
    growth = _slot(settings, "growth.start")[0]
    along_gradient = (growth.get("start") or ("gradient" if growth.get("trial") else "random")) == "gradient"
    if key == "train.eval_batch_size" and along_gradient and folder.finished_result() is None:
        raise InputError(
            f"{key} cannot change in this run: a growth that starts along the gradient sizes its new ranks on one "
            "validation batch. Resume it as it is, or start a new run."
        )


def _follow_moved_objects(settings: dict[str, Any], run: Path) -> None:
    lists = [entries for key in ("earlier", "callbacks") if isinstance(entries := settings.get(key), list)]
    for section in (settings.get("benchmark"), settings.get("model"), *chain(*lists)):
        for key in ("path", "name"):
            if isinstance(section, dict) and isinstance(section.get(key), str):
                section[key] = found_near(run, section[key])


def from_the_start(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings for a new run, which begins with the values that they have now."""
    own = {key: value for key, value in settings.get("user_settings", {}).items() if key != "began_with"}
    return {**settings, "out": None, **({"user_settings": own} if own else {})}


def check_shipped(settings: Any, source: Path) -> None:
    """A folder may come from anyone, and importing what it names would run their code."""
    if any(_values(settings, "trust_remote_code")):
        raise InputError(
            f"{source} sets model.trust_remote_code, which runs a model's own code. To allow it, add --trust."
        )
    if any(_values(settings, "callbacks")):
        raise InputError(f"{source} names callbacks, which are code from outside perdure. To run them, add --trust.")
    if own_tasks := [entry for entry in next(_values(settings, "lm_eval"), None) or () if "/" in str(entry)]:
        raise InputError(
            f"{source} names {own_tasks[0]}, a task that may run code of its own. To allow it, add --trust."
        )
    metrics = [metric for metric in map(str, _values(settings, "metric")) if "." in metric]
    for target in [*metrics, *map(str, _values(settings, "_target_"))]:
        if target in metrics or not target.startswith("perdure.") or "__" in target:
            raise InputError(f"{source} names {target}, which is not part of perdure. To import it, add --trust.")


def _values(node: Any, key: str) -> Iterator[Any]:
    if isinstance(node, Mapping):
        if key in node:
            yield node[key]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _values(child, key)


def _slot(settings: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    *groups, name = key.split(".")
    section: Any = settings
    for group in groups:
        section = section.get(group) if isinstance(section, dict) else None
    return section if isinstance(section, dict) else {}, name


def _make_paths_absolute(settings: dict[str, Any]) -> None:
    probes, method = _slot(settings, "probes.lm_eval")[0], _slot(settings, "method.path")[0]
    if tasks := probes.get("lm_eval"):  # each a name, or a task's file
        names = map(str, tasks if isinstance(tasks, list) else [tasks])
        probes["lm_eval"] = [
            str(Path(n).expanduser().absolute()) if n.endswith((".yaml", ".yml")) else n for n in names
        ]
    slots = [(key, *_slot(settings, key)) for key in PATH_KEYS if key != "method.path"]
    # Only of a shipped method: another's `path` may be anything.
    shipped = [m for m in member_sections(method).values() if str(m.get("_target_")).startswith("perdure.")]
    for key, section, name in [*slots, *(("method.path", member, "path") for member in shipped)]:
        if isinstance(section.get(name), str | int):
            path = Path(str(section[name])).expanduser()
            from_hub = key == "model.name" or str(section.get("_target_")).endswith(".Hub")
            if not from_hub or path.is_dir():
                section[name] = str(path.absolute())
