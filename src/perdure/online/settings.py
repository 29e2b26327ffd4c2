"""The `online` config section, and the settings of a stream: a preset's, the run's method, and the user's changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf

from perdure.configuration import shipped
from perdure.configuration.loader import Loader, parse_overrides
from perdure.configuration.quoting import literal, quoted
from perdure.configuration.settings import RELOCATABLE, resolve, stored
from perdure.settings.combinations import (
    auto_strength_keys,
    kept_replay,
    kept_sections,
    member_key,
    member_sections,
    with_auto_strength_as,
)
from perdure.storage.folder import RunFolder
from perdure.system.errors import InputError, check_range, suggest
from perdure.system.warning_log import warn

_GROUPS = ("optimizer", "schedule", "guard")
_SECTIONS = (*_GROUPS, "method", "replay", "online")
_OF_THE_RUN = (*RELOCATABLE, "trainer.accelerator")
_SINGLE = (
    "preset",
    "method",
    *_GROUPS,
    "train.batch_size",
    "seed",
    "checkpoint.every_n_steps",
    "checkpoint.every_seconds",
)


@dataclass
class Stream:
    threshold: float = 0.3
    queue: int = 64
    consolidate_every: int | None = 1000
    schedule_steps: int = 1000
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("online.threshold", self.threshold, at_least=0, at_most=1)
        check_range("online.queue", self.queue, at_least=0)
        check_range("online.consolidate_every", self.consolidate_every, at_least=1)
        check_range("online.schedule_steps", self.schedule_steps, at_least=1)


def stream_settings(folder: RunFolder, overrides: Sequence[str], trust: bool, config_dir: str | None) -> dict[str, Any]:
    """The run's settings, with those that say how to learn replaced."""
    lines = quoted(overrides)
    given = {override.key_or_group: line for line, override in zip(lines, parse_overrides(lines), strict=True)}
    for key in given:
        if key not in (*_OF_THE_RUN, *_SINGLE) and not key.startswith(tuple(f"{name}." for name in _SECTIONS)):
            known = [*_OF_THE_RUN, *_SINGLE, "method.strength", "optimizer.lr", "online.threshold"]
            raise InputError(f"{given[key]} does not apply to online learning. {suggest(key, known)}")
    moved = [given.pop(key) for key in _OF_THE_RUN if key in given]
    run = stored(folder, ["trainer.accelerator=auto", *moved, "trainer.devices=1"], trust)
    used = run["choices"]["method"]
    chosen = _chosen_method(run, given)
    if (keys := auto_strength_keys(run["method"])) and chosen != "frozen":
        run["method"] = with_auto_strength_as(run["method"], _last_strength(folder, f"{keys[0]}.strength", given))
    loader = Loader(config_dir)
    # The user's own method needs no --config-dir if the run has all of its settings.
    as_stored = chosen == used and not loader.has_option("method", chosen)
    changes = [given.pop(key).lstrip("+") for key in list(given) if as_stored and key.startswith("method.")]
    implied = _continued(run, given) if "online" in run and "preset" not in given else []
    implied += [f"{key}={literal(value)}" for key, value in kept_replay(run, chosen).items()]
    implied = [
        f"seed={run.get('online', run)['seed']}",
        *(["method=finetune"] if as_stored else _of_the_method(run, chosen, named_preset="preset" in given)),
        *(line for line in implied if line.partition("=")[0] not in given),
    ]
    default_preset = [] if "preset" in given else ["preset=online"]
    config = loader.compose(["experiment=none", *default_preset, *implied, *given.values()])
    own = resolve(config, for_a_run=False)
    if "online" not in run and not given.keys() & {"preset", "optimizer", "optimizer.lr"}:
        own["optimizer"]["lr"] = _default_rate(run["optimizer"], own["optimizer"])
    if as_stored:
        own["method"] = OmegaConf.to_container(
            OmegaConf.merge({"method": run["method"]}, OmegaConf.from_dotlist(changes)).method
        )
    if keys := auto_strength_keys(own["method"]):
        raise InputError(
            f"{keys[0]}.strength=auto tries strengths on a whole task, which a stream lacks. Give a number."
        )
    return run | {
        **{section: own[section] for section in (*_GROUPS, "method", "replay", "checkpoint")},
        "train": run["train"] | {"batch_size": own["train"]["batch_size"], "accumulate": 1},
        "online": OmegaConf.to_container(config.online, resolve=True),
        "choices": run["choices"]
        | {group: own["choices"][group] for group in (*_GROUPS, "preset")}
        | {"method": chosen},
    }


def _chosen_method(run: Mapping[str, Any], given: dict[str, str]) -> str:
    """The one that is `given`, or else the run's own. Keys that choose or would not apply are taken out of `given`.

    A stream cannot correct the sums of a fitted head for features that move, so there the backbone is frozen.
    """
    used, head = run["choices"]["method"], run["head"]
    named = given.pop("method", "").partition("=")[2].strip("'\"")
    wanted = named or ("frozen" if used == "first_task" else used)
    is_fitted = str(head["_target_"]).startswith("perdure.heads.closed_form.") or head.get("align")
    began_otherwise = "online" in run and used != "frozen"
    is_from_outside = named and not all(shipped.has("method", member) for member in named.split("+"))
    if not is_fitted or wanted == "frozen" or began_otherwise or is_from_outside:
        return wanted
    unused = [given.pop(key) for key in list(given) if key.startswith(("method.", "replay."))]
    warn(
        f"The backbone stays as it is, and the examples join the sums of head={run['choices']['head']}, which forget "
        f"nothing as long as the features do not move. So {' '.join([f'method={wanted}', *unused])} has no effect. "
        "To train the backbone too, give the rows to a run with init_from."
    )
    return "frozen"


def _default_rate(of_the_run: Mapping[str, Any], of_the_preset: Mapping[str, Any]) -> float:
    """A model that was trained at a lower rate than the preset's, as when all its weights train, keeps that rate."""
    is_the_same_optimizer = of_the_run["_target_"] == of_the_preset["_target_"]
    return min(of_the_run["lr"], of_the_preset["lr"]) if is_the_same_optimizer else of_the_preset["lr"]


def _last_strength(folder: RunFolder, key: str, given: Mapping[str, str]) -> float:
    """What a run with `strength=auto` found for its last task."""
    found = [strength for strength in (folder.read_result() or {}).get("strengths", ()) if strength]
    if not found and key not in given:
        raise InputError(f"{folder.path} has {key}=auto, and no task needed one to be found. Give {key} a number.")
    return found[-1] if found else 0.0


def _of_the_method(run: Mapping[str, Any], chosen: str, named_preset: bool) -> list[str]:
    """A method that the run had, alone or in a combination, keeps its settings."""
    lines, kept = [f"method={chosen}"], kept_sections(run, chosen)
    with_fisher = next((old for old in member_sections(run["method"]).values() if "space" in old), None)
    for name in chosen.split("+"):
        key = member_key(name if "+" in chosen else "")
        if name == "ewc_pp":
            lines += _of_ewc(run, key, kept.get(key, with_fisher), named_preset)
        else:
            lines += [f"++{line}" for line in _lines(key, kept.get(key, {}))]
    return lines


def _of_ewc(run: Mapping[str, Any], key: str, before: Mapping[str, Any] | None, named_preset: bool) -> list[str]:
    """Unless a preset is named, the penalty goes on as in the run: a strength means nothing in another space."""
    if before is None:
        lora = str(run["adapter"]["_target_"]).endswith("LoRA")
        return ["tuned.space=kronecker"] if lora and not named_preset else []
    lines = _lines(
        key,
        {
            name: before[name]
            for name in ("labels", "curvature", "directions", "gamma", "decay", "every")
            if name in before
        },
    )
    if not named_preset or before["space"] != "factors":
        table = "features" if before.get("curvature") == "features" else "ewc_pp"
        lines.append(f"tuned.{table}.{before['space']}={before['strength']}")
    return lines if named_preset else [*lines, f"tuned.space={before['space']}"]


def _continued(run: Mapping[str, Any], given: Mapping[str, str]) -> list[str]:
    """What an earlier stream was learned with."""
    kept = [group for group in _GROUPS if group not in given]
    lines = [f"{group}={run['choices'][group]}" for group in (*kept, "preset")]
    lines.append(f"train.batch_size={run['train']['batch_size']}")
    for section in (*kept, "online"):
        lines += _lines(section, {key: value for key, value in run[section].items() if key != "seed"})
    return lines


def _lines(section: str, values: Mapping[str, Any]) -> list[str]:
    """Only of plain names, so that a folder from anyone cannot spell `_target_` in another way."""
    plain = (key for key in values if str(key).isidentifier() and key != "_target_")
    return [f"{section}.{key}={literal(values[key])}" for key in plain]
