"""Changing a run's stored settings, so that keys which follow a changed one change with it and all others stay.

A stored config holds values only. Which of them follow others, as `benchmark.seed` follows `seed`, is read off the
config files: they are composed without the change and with it, and the difference is applied to what was stored.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from perdure.analysis.runs import dotted_items
from perdure.configuration.loader import COMPONENT_GROUPS, Loader, parse_overrides
from perdure.configuration.old_rules import refuse_old_rules
from perdure.configuration.quoting import literal
from perdure.configuration.settings import resolve
from perdure.system.errors import InputError

_NOTES = ("out", "choices", "user_settings", "earlier")  # which no override sets in a run's settings
_OVERLAYS = ("experiment", "preset", "sweep")
_ABSENT: Any = object()


def leaves(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each value by the key that would set it, with the options of the groups."""
    values = {key: value for key, value in settings.items() if key not in _NOTES}
    return dict(settings.get("choices", {})) | dict(dotted_items(values))


def with_difference(stored: Any, before: Any, after: Any) -> Any:
    """`stored`, but as `after` wherever that differs from `before`. A section of another class is replaced whole."""
    if before == after:
        return stored if stored is _ABSENT else copy.deepcopy(stored)
    sections = all(isinstance(node, dict) for node in (stored, before, after))
    if not sections or before.get("_target_") != after.get("_target_"):
        return after
    merged = {
        key: with_difference(*(node.get(key, _ABSENT) for node in (stored, before, after))) for key in stored | after
    }
    return {key: value for key, value in merged.items() if value is not _ABSENT}


def missing_options(stored: Mapping[str, Any], loader: Loader) -> list[str]:
    """The options that the run chose, and that `loader` has no file for."""
    return [f"{g}={option}" for g, option in stored["choices"].items() if option and not loader.has_option(g, option)]


def changed(stored: Mapping[str, Any], changes: list[str], loader: Loader, sweep: str | None = None) -> dict[str, Any]:
    """The settings of the run's own command line with `changes` added, as far as `stored` tells that line.

    `sweep` names the sweep's file if the run was one of its jobs, as that file may tie keys together too.
    """
    files = {**stored, "choices": {**stored["choices"], "sweep": sweep}}
    if missing := missing_options(files, loader):
        raise InputError(f"The run has {missing[0]}, which is not shipped. Add the --config-dir that holds it.")
    values = {override.key_or_group: override.value() for override in parse_overrides(changes, loader)}
    lines = _lines_of(files, loader, values.get("init_from") or stored.get("init_from"))
    config = loader.compose(list(lines.values()))
    typed = _typed_keys(stored, config)
    pinned = _pin_stored_values(config, leaves(stored), typed or ())
    before = resolve(config)

    config = loader.compose([*(line for key, line in lines.items() if key not in values), *changes])
    overridden = [key for key in values if not loader.repository.group_exists(key)]
    overridden = [key for key in overridden if not isinstance(values[key], dict)] + [
        key for key in config.hydra.runtime.given if any(key.startswith(f"{table}.") for table in overridden)
    ]
    if "train.epochs" in overridden:
        overridden.append("train.steps_per_task")  # which would replace it
    written, choices = _written(config), config.hydra.runtime.choices
    for key, value in pinned.items():
        group = key.partition(".")[0]
        replaced = group in COMPONENT_GROUPS and choices.get(group) != stored["choices"].get(group)
        # Another option gets what the user typed, if it has such a key, and nothing that was meant for the old one.
        if replaced and not (key in written and (typed is None or key in typed)):
            continue
        if replaced and key.endswith(".rules_version"):  # other data, or another model, gets today's rules
            continue
        if not any(f"{key}.".startswith(f"{own}.") or own.startswith(f"{key}.") for own in overridden):
            _set(config, key, value)
    after = resolve(config)

    settings: dict[str, Any] = with_difference(dict(stored), before, after)
    if "init_from" in values and "earlier" in after:
        settings["earlier"] = after["earlier"]
    refuse_old_rules(settings, [stored])
    kept = [key for key in (pinned if typed is None else typed) if key in leaves(settings)]
    settings["user_settings"] = after["user_settings"] | {"given": sorted({*kept, *after["user_settings"]["given"]})}
    return settings


def _lines_of(stored: Mapping[str, Any], loader: Loader, init_from: Any) -> dict[str, str]:
    """The overrides that choose the run's files. What its experiment chooses is left to that, or to another."""
    choices = {group: option for group, option in stored["choices"].items() if option}
    lines = {group: f"{group}={choices[group]}" for group in _OVERLAYS if group in choices}
    if stored.get("init_from"):
        lines["init_from"] = f"init_from={literal(str(init_from))}"
    implied = loader.compose(list(lines.values())).hydra.runtime.choices
    return lines | {group: f"{group}={option}" for group, option in choices.items() if implied.get(group) != option}


def _typed_keys(stored: Mapping[str, Any], config: DictConfig) -> set[str] | None:
    """The keys that were set on the command line, and not in the user's files. None if the run did not record them."""
    if "user_settings" not in stored:
        return None
    return set(stored["user_settings"].get("given", ())) - set(config.hydra.runtime.given)


def _pin_stored_values(config: DictConfig, stored: Mapping[str, Any], typed: Collection[str]) -> dict[str, Any]:
    """Write into `config` the stored values that were typed or that it does not give, and return them.

    Plain values come first, then references, then what a resolver computes, as each may follow from those before.
    """
    written, pinned = _written(config), {}
    wanted = {k: v for k, v in stored.items() if not k.endswith("_target_") and k not in config.hydra.runtime.choices}

    def depth(key: str) -> int:
        text = str(written.get(key))
        return 0 if key in typed or "${" not in text else 1 + (":" in text)

    for key in sorted(wanted, key=depth):
        value = OmegaConf.select(config, key, default=_ABSENT, throw_on_resolution_failure=False)
        if key in typed or value != wanted[key]:
            pinned[key] = wanted[key]
            _set(config, key, wanted[key])
    return pinned


def _written(config: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(config)
    return leaves(values)


def _set(config: DictConfig, key: str, value: Any) -> None:
    literally = value.replace("${", r"\${") if isinstance(value, str) else value
    OmegaConf.update(config, key, literally, merge=False, force_add=True)
