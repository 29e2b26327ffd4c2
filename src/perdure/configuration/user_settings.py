"""Which keys the user set, and which of those never reach a run. The run warns of any that has no effect."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

# Of Hydra's own settings, perdure reads only these. The first two name the folder if `out` does not.
_HYDRA_IN_A_RUN = ("hydra.run.dir", "hydra.searchpath")
_HYDRA_IN_A_SWEEP = (
    *("hydra.sweep.dir", "hydra.searchpath", "hydra.mode"),
    *("hydra.launcher", "hydra/launcher", "hydra.sweeper", "hydra/sweeper"),
)


def keys_given(overrides: list[Override], own_files: list[Any]) -> list[str]:
    """The keys on the command line, a removed one with its ~, and those in the user's own experiment or preset.

    Not an experiment's `tuned` table, which is for whichever method is chosen.
    """
    keys = [
        key for content in own_files for key in dotted_keys(content) if key.split(".")[0] not in ("defaults", "tuned")
    ]
    for override in overrides:
        key = override.key_or_group
        if override.is_delete():
            keys.append(f"~{key}")
        else:
            keys += dotted_keys({key: override.value() if not override.is_sweep_override() else None})
    return list(dict.fromkeys(keys))


def ignored(config: DictConfig, given: list[str], in_a_sweep: bool, resolved: Callable[[], Any]) -> dict[str, str]:
    """The reason for each given key that no part of a run reads. `resolved` gives the run's settings from `config`."""
    reasons = {}
    for key in given:
        if key.startswith("hydra") and (reason := _why_hydra_key_is_ignored(key, in_a_sweep, "out" in given)):
            if f"${{hydra:{key.removeprefix('hydra.')}}}" not in str(OmegaConf.to_container(config)):
                reasons[key] = reason
        elif key.startswith("tuned.") and not _is_looked_up(config, key, resolved):
            reasons[key] = "this run does not look that value up"
    return reasons


def dotted_keys(node: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in node.items():
        if isinstance(value, dict) and value:
            yield from dotted_keys(value, f"{prefix}{key}.")
        elif key != "_target_":
            yield f"{prefix}{key}"


def _why_hydra_key_is_ignored(key: str, in_a_sweep: bool, has_out: bool) -> str | None:
    if not key.startswith(_HYDRA_IN_A_SWEEP if in_a_sweep else _HYDRA_IN_A_RUN):
        if key.startswith((*_HYDRA_IN_A_RUN, *_HYDRA_IN_A_SWEEP)):
            return f"it is for {'a single run' if in_a_sweep else 'sweeps'}"
        return "perdure makes its own folders, logs and processes, and does not read it"
    return "out names the folder" if key.endswith(".dir") and has_out else None


def _is_looked_up(config: DictConfig, key: str, resolved: Callable[[], Any]) -> bool:
    """It leaves an interpolation at `key` as it was written, as a sweep resolves one config for many jobs."""
    table, _, name = key.rpartition(".")
    before, entries = resolved(), OmegaConf.select(config, table, default=None)
    written: Any = OmegaConf.to_container(entries) if OmegaConf.is_dict(entries) else {}
    value = written[name] if name in written else OmegaConf.select(config, key, default=None)
    OmegaConf.update(config, key, "another value", merge=False)
    try:
        return resolved() != before
    finally:
        OmegaConf.update(config, key, value, merge=False)
