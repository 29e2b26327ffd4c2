"""The `online` config section, and the settings of a stream: a preset's, the run's EWC++, and the user's changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf

from perdure.configuration.loader import Loader, parse_overrides
from perdure.configuration.quoting import literal, quoted
from perdure.configuration.settings import RELOCATABLE, resolve, stored
from perdure.errors import InputError, check_range, suggest
from perdure.results.folder import RunFolder

_GROUPS = ("optimizer", "schedule", "guard")
_SECTIONS = (*_GROUPS, "method", "online")
_OF_THE_RUN = (*RELOCATABLE, "trainer.accelerator")
_SINGLE = ("preset", *_GROUPS, "train.batch_size", "seed", "checkpoint.every_n_steps", "checkpoint.every_seconds")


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


def stream_settings(folder: RunFolder, overrides: Sequence[str], trust: bool) -> dict[str, Any]:
    """The run's settings, with those that say how to learn replaced."""
    lines = quoted(overrides)
    given = {override.key_or_group: line for line, override in zip(lines, parse_overrides(lines), strict=True)}
    for key in given:
        if key not in (*_OF_THE_RUN, *_SINGLE) and not key.startswith(tuple(f"{name}." for name in _SECTIONS)):
            known = [*_OF_THE_RUN, *_SINGLE, "method.strength", "optimizer.lr", "online.threshold"]
            raise InputError(f"{given[key]} does not apply to online learning, which uses EWC++. {suggest(key, known)}")
    moved = [given.pop(key) for key in _OF_THE_RUN if key in given]
    run = stored(folder, ["trainer.accelerator=auto", *moved, "trainer.devices=1"], trust)
    implied = _continued(run, given) if "online" in run and "preset" not in given else []
    implied = [
        f"seed={run.get('online', run)['seed']}",
        *_of_the_method(run, named_preset="preset" in given),
        *(line for line in implied if line.partition("=")[0] not in given),
    ]
    config = Loader().compose(
        ["experiment=none", *["preset=online"] * ("preset" not in given), *implied, *given.values()]
    )
    own = resolve(config, for_a_run=False)
    return run | {
        **{section: own[section] for section in (*_GROUPS, "method", "checkpoint")},
        "train": run["train"] | {"batch_size": own["train"]["batch_size"], "accumulate": 1},
        "online": OmegaConf.to_container(config.online, resolve=True),
        "choices": run["choices"] | {group: own["choices"][group] for group in (*_GROUPS, "method", "preset")},
    }


def _of_the_method(run: Mapping[str, Any], named_preset: bool) -> list[str]:
    """Unless a preset is named, the penalty goes on as in the run: a strength means nothing in another space."""
    method = run["method"]
    if "space" not in method:
        lora = str(run["adapter"]["_target_"]).endswith("LoRA")
        return ["tuned.space=kronecker"] * (lora and not named_preset)
    lines = [
        f"method.{key}={method[key]}" for key in ("labels", "directions", "gamma", "decay", "every") if key in method
    ]
    if not named_preset or method["space"] != "factors":
        lines.append(f"tuned.ewc_pp.{method['space']}={method['strength']}")
    return lines + [f"tuned.space={method['space']}"] * (not named_preset)


def _continued(run: Mapping[str, Any], given: Mapping[str, str]) -> list[str]:
    """What an earlier stream was learned with."""
    kept = [group for group in _GROUPS if group not in given]
    lines = [f"{group}={run['choices'][group]}" for group in (*kept, "preset")]
    lines.append(f"train.batch_size={run['train']['batch_size']}")
    for section in (*kept, "online"):
        # Only plain names, so that a folder from anyone cannot spell `_target_` in another way.
        own = {k: v for k, v in run[section].items() if str(k).isidentifier() and k not in ("_target_", "seed")}
        lines += [f"{section}.{key}={literal(value)}" for key, value in own.items()]
    return lines
