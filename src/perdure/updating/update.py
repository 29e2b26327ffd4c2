"""An update from its command to its folder: settings, training in a hidden folder, the gate, and moving up."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from perdure.building.config import parse
from perdure.configuration.stored import stored_settings
from perdure.inference import loading
from perdure.inference.model import TrainedModel
from perdure.launch.job import Job
from perdure.launch.start import launch
from perdure.storage.folder import RunFolder
from perdure.system.errors import InputError, Interrupted
from perdure.system.warning_log import collected
from perdure.updating.agreement import check_agreement
from perdure.updating.gate import Gate, publish
from perdure.updating.labels import with_edited_labels
from perdure.updating.settings import update_settings
from perdure.updating.staging import staging


def update(
    run: Path,
    data: Path | None,
    out: Path,
    changes: Sequence[str] = (),
    trust: bool = False,
    config_dir: str | None = None,
) -> dict[str, Any]:
    """Teach the finished `run` the rows in `data`, and return the result of the new run in `out`.

    Its status is "refused" if the gate has found it worse, and `out` then has no model.
    """
    for name, place in (("RUN", run), ("DATA", data)):
        if place is not None and out.resolve().is_relative_to(place.resolve()):
            raise InputError(f"--out {out} lies in {name}, which an update only reads. Choose a folder beside it.")
    if "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:  # all would want the folder and the gate
        raise InputError("An update starts its own ranks. Give the command once, without torchrun: trainer.devices=N.")
    earlier = RunFolder(run)
    with collected() as warnings:
        settings = with_edited_labels(update_settings(earlier, data, changes, trust, config_dir))
        gate = _checks_before_training(earlier, settings, trust)
    with staging(out, _stamp(settings, earlier, data)) as place:
        try:
            result = launch(Job(settings, place)).result
        except Interrupted as stop:
            raise Interrupted(stop.signum, "To go on from there, give the same command again.") from None
        if gate is not None:
            return gate.judge(RunFolder(place), warnings)
        publish(RunFolder(place), result, warnings)
        return result


def _checks_before_training(run: RunFolder, settings: Mapping[str, Any], trust: bool) -> Gate | None:
    """They share the run's model, which is loaded only if one needs it, and is let go before training."""
    config, load_model = parse(settings), cache(partial(_model_before, run, settings, trust))
    gate = Gate.score_before(load_model, config) if config.gate.path else None
    if config.update["task"]:
        check_agreement(run, load_model, config)
    return gate


def _model_before(run: RunFolder, settings: Mapping[str, Any], trust: bool) -> TrainedModel:
    """The run's, from wherever the update's `settings` say that its base model is, and on their device."""
    own = stored_settings(run, [], trust)
    own["trainer"] |= {"accelerator": settings["trainer"]["accelerator"], "devices": 1, "num_nodes": 1}
    own["model"] |= {key: value for key, value in settings["model"].items() if key == "name"}
    config = parse(own)
    return loading.load(run, config, device=config.trainer.device())


def _stamp(settings: Mapping[str, Any], run: RunFolder, data: Path | None) -> str:
    """Equal for two tries only with the same settings, and if neither RUN, DATA nor the gate's file was touched."""
    places = [Path(place) for place in (data, settings["gate"]["path"]) if place]
    files = [run.result, *places, *sorted(file for place in places for file in place.rglob("*"))]
    times = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
    return hashlib.sha256(json.dumps([settings, times], sort_keys=True).encode()).hexdigest()
