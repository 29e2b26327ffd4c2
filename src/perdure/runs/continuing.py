"""Going on from a stored state: a run's own after an interruption, or another's for `init_from` and online learning."""

import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from perdure.building.config import RunConfig
from perdure.checkpointing import tensor_tree
from perdure.checkpointing.checkpoints import Checkpoints
from perdure.data.corpus.windows import CorpusWindows
from perdure.method_api.combined import members_of
from perdure.method_api.method import Method
from perdure.settings.combinations import member_key, member_sections
from perdure.settings.schema import defaults
from perdure.state.run_state import CHECKPOINT_FORMAT, STREAM_STATE_FORMAT
from perdure.storage.files import cannot_write, check_format
from perdure.storage.folder import RunFolder
from perdure.storage.record import Record
from perdure.system.errors import InputError
from perdure.system.warning_log import warn
from perdure.tasks.sequence import TaskSequence

_OF_INIT_FROM = "In the run that this continues: "
#: The key in a stored state of what only the same class of component can use, by that component's config group.
_STATE_OF_GROUP = {"growth": "growth", "guard": "guard", "optimizer": "moments"}


def own_state(folder: RunFolder) -> dict[str, Any] | None:
    """The run's last whole checkpoint, or None if it has none."""
    checkpoints = Checkpoints(folder.checkpoints)
    stored = checkpoints.load()
    if stored is not None:
        check_format(checkpoints.latest, stored, CHECKPOINT_FORMAT)
        if "stream" in stored:
            check_format(checkpoints.latest, stored["stream"], STREAM_STATE_FORMAT)
    return stored


def needed_state(path: Path, needed_by: str, newest_format: int = CHECKPOINT_FORMAT) -> dict[str, Any]:
    try:
        stored = tensor_tree.read(path)
    except tensor_tree.DamagedFile as error:
        raise InputError(f"{needed_by} needs {path}, which is missing or damaged ({error}).") from None
    check_format(path, stored, newest_format)
    return stored


def usable_state(stored: Mapping[str, Any], before: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The state that a run with the settings `before` has stored, without the parts that the new `settings` cannot use.

    A component that is replaced by one of another class starts afresh. The caller says so, or refuses.
    """
    usable = dict(stored) | {"method": _method_state(stored["method"], before["method"], settings["method"])}
    for group, key in _STATE_OF_GROUP.items():
        if before[group]["_target_"] != settings[group]["_target_"]:
            usable[key] = {}
    if _classes(before["method"]) != _classes(settings["method"]):
        usable["trainable"] = None  # which the earlier method may have chosen
    if bool(before["replay"]["size"]) != bool(settings["replay"]["size"]):
        usable["replay"] = {}
    return usable


def _method_state(state: Any, before: Mapping[str, Any], method: Mapping[str, Any]) -> Any:
    """A member takes the state of one of its class: the one with its name, or else with its settings, or the first."""
    old, states = member_sections(before), {}
    for name, section in member_sections(method).items():
        if alike := [other for other in old if old[other]["_target_"] == section["_target_"]]:
            source = max(alike, key=lambda other: (other == name, old[other] == section))
            states[name] = member_state(state, source)
    return states.get("", states)


def member_state(state: Any, name: str) -> Any:
    """One member's part of a method's state. A method that is alone has the name ""."""
    return state.get(name, {}) if name else state


def new_members(before: Mapping[str, Any], method: Mapping[str, Any]) -> dict[str, Any]:
    """By name, the sections of those members of `method` whose class the method `before` did not have."""
    return {name: own for name, own in member_sections(method).items() if own["_target_"] not in _classes(before)}


def final_state(folder: RunFolder, settings: Mapping[str, Any], method: Method) -> dict[str, Any] | None:
    """What `init_from` takes over of a finished run's last state. It warns of what is lost.

    None for a method that trains all tasks at once, as the earlier run did: one longer run would start from the base.
    """
    before = folder.read_config()
    if method.stage(1, 2).start == 0:
        if _classes(before["method"]) == _classes(settings["method"]):
            warn(
                "This method trains all tasks at once, so init_from gives it only its settings and tasks, not weights."
            )
            return None
        warn("This method trains all tasks at once, and here has the steps of init_from on top of a whole run's.")
    stored = needed_state(Checkpoints(folder.checkpoints).latest, "init_from")
    if stored["adapter_per_task"] != method.adapter_per_task:
        raise InputError(
            f"init_from used method={before['choices']['method']}. A run with an adapter for each task and a run "
            "with one for all cannot continue each other. Keep the method."
        )
    starts_afresh = map(member_key, new_members(before["method"], settings["method"]))
    if any(members_of(method)[key].adapter_per_task for key in starts_afresh):
        raise InputError(
            f"init_from used method={before['choices']['method']}, and no other method can take over the adapters "
            "that it keeps for its tasks. Keep the method."
        )
    old_size, size = before["replay"]["size"], settings["replay"]["size"]
    if size and old_size and size != old_size:
        raise InputError(f"init_from has a buffer of replay.size={old_size}, which cannot change.")
    if size and not old_size:
        warn("init_from kept no rows, so the buffer starts empty and will hold none of its tasks.")
    if before.get("callbacks") and not settings.get("callbacks"):
        warn("init_from had callbacks, which are code and are not taken over. To go on with them, give them again.")
    for name, section in new_members(before["method"], settings["method"]).items():
        if len(section) > 1:  # it has settings, and so presumably a state
            member = member_key(name) if name else "this one"
            warn(f"init_from used another method, so {member} starts with no record of those tasks.")
    if before["method"] != settings["method"]:  # a strength that was found for another penalty is no guide
        for search in stored["record"].get("strength_searches", {}).values():
            search["estimate"] = None
    return usable_state(stored, before, settings)


def _classes(method: Mapping[str, Any]) -> list[str]:
    return [section["_target_"] for section in member_sections(method).values()]


def carry_over(stored: dict[str, Any], fresh: Record, sequence: TaskSequence, more_tasks: bool, watched: bool) -> None:
    """Check that `stored` was trained on the data that `fresh` describes, and fit its record to it."""
    record = Record.from_state_dict(stored["record"])
    if record.tasks != (fresh.tasks[: len(record.tasks)] if more_tasks else fresh.tasks):
        raise InputError(f"The tasks have changed: the run had {record.tasks}, and there are now {fresh.tasks}.")
    for own in sequence.tasks[: len(record.tasks)] if more_tasks else ():
        if isinstance(own.splits.get("train"), CorpusWindows):  # which loses any text that a new corpus holds out
            record.rows[own.name] = record.rows[own.name] | {"train": len(own.splits["train"])}
    for task in record.tasks & fresh.rows.keys():  # the others have no rows any more
        if record.environment["data"][task] != fresh.environment["data"][task] or record.rows[task] != fresh.rows[task]:
            raise InputError(f"The data of task '{task}' has changed since the run began. Put it back, or start anew.")
    for known in (task for task in sequence.tasks if task.splits):
        before = stored["objectives"].get(known.name)  # an earlier release's lacks the fields that came later
        if before is not None and defaults(type(known.kind)) | before != asdict(known.kind):
            raise InputError(f"The prompt or the responses of task '{known.name}' would differ from those it learned.")
    for labels, (name, now) in zip(stored["heads"].values(), sequence.head_labels.items(), strict=False):
        if len(now) != len(labels):
            raise InputError(
                f"The head '{name}' was trained without the labels {now[len(labels) :]}, and cannot gain any. "
                "For a model that can, train it with benchmark.scenario=class."
            )

    if watched and not record.test.worst:
        if len(record.test.matrix) > 1:
            raise InputError(
                "init_from had no evaluation.every_n_steps, so its worst case is unknown. Leave that unset."
            )
        for test, validation in zip(record.test.matrix, record.validation.matrix, strict=True):
            record.note_worst(test[:1], validation[:1])

    record.probes = _probes_so_far(record, fresh, more_tasks)
    record.predictions_format = fresh.predictions_format or record.predictions_format
    if more_tasks:  # its scores are this run's too, but its settings may not be
        record.stream, record.confusions = {}, {}
        record.cost = {name: value for name, value in record.cost.items() if name in fresh.cost}
        earlier = [text for text in record.warnings if text not in fresh.warnings]
        record.warnings = [text if text.startswith(_OF_INIT_FROM) else _OF_INIT_FROM + text for text in earlier]
        record.updated_with = None if fresh.updated_with is None else fresh.tasks[len(record.tasks) :]
        if record.updated_with is not None:  # an update reports on itself, so that its folder does not grow
            record.warnings, record.seconds, stored["event_bytes"] = [], fresh.seconds, 0
            record.predictions_format = fresh.predictions_format

    added = [None] * (len(fresh.tasks) - len(record.tasks))
    for scores in (record.test, record.validation):
        scores.untrained = scores.untrained and [*scores.untrained, *added]
        scores.worst = [s if t.splits else None for s, t in zip(scores.worst, sequence.tasks, strict=False) if watched]
        scores.matrix = [[*row, *added] for row in scores.matrix]
    for field in ("tasks", "task_metrics", "class_incremental", "classes_seen", "seed", "finds_strength"):
        setattr(record, field, getattr(fresh, field))
    record.task_classes = fresh.task_classes
    for field in ("rows", "truncated", "left_out", "unsampled_rows"):
        setattr(record, field, getattr(record, field) | getattr(fresh, field))
    old, new = record.environment, fresh.environment
    sources = old.get("sources", ()) if record.rows.keys() - fresh.rows.keys() else ()
    record.environment = new | {"data": old["data"] | new["data"], "sources": sorted({*sources, *new["sources"]})}
    stored["record"] = record.state_dict()


def _probes_so_far(record: Record, fresh: Record, more_tasks: bool) -> dict[str, Any]:
    """A run that continues another may have other probes. Those that are new have no earlier scores."""
    before, now = (
        list(zip(*(one.probes.get(key, ()) for key in ("names", "metrics", "fingerprints")), strict=True))
        for one in (record, fresh)
    )
    if before == now:
        return record.probes
    if not more_tasks:
        raise InputError("The probes have changed since the run began. Put them back, or start anew.")
    for name, *_ in (probe for probe in now if probe not in before):
        warn(f"init_from was not scored on the probe '{name}' as it is now, so its change is unknown.")
    rows = [record.probes.get("untrained", []), *record.probes.get("matrix", [[]] * len(record.test.matrix))]
    untrained, *matrix = ([row[before.index(probe)] if probe in before else None for probe in now] for row in rows)
    return fresh.probes and fresh.probes | {"untrained": untrained, "matrix": matrix}


def copy_history(source: RunFolder, folder: RunFolder, config: RunConfig) -> None:
    """So that a continuing run's folder is whole without the one that it continues. An update takes no history."""
    try:
        if config.update:
            if config.method.adapter_per_task:
                shutil.copytree(source.adapters, folder.adapters, dirs_exist_ok=True, copy_function=shutil.copyfile)
            return
        shutil.copyfile(source.events, folder.events)
        for place in [source.adapters, *filter(Path.exists, (source.task_predictions, source.probe_predictions))]:
            shutil.copytree(place, folder.path / place.name, dirs_exist_ok=True, copy_function=shutil.copyfile)
    except FileNotFoundError:
        warn("%s lacks its events or adapters, so this run's folder will too.", source.path)
    except OSError as error:
        raise cannot_write(folder.path, error) from None
