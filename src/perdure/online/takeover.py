"""What a stream takes over from the run, or the earlier stream, that it continues: a method's state and a buffer."""

import copy
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from perdure.building import components
from perdure.checkpointing import tensor_tree
from perdure.checkpointing.checkpoints import Checkpoints
from perdure.fisher.conversion import as_factors
from perdure.fisher.elastic import ElasticWeights, anchored_names
from perdure.lora.peft_reader import read_tensors
from perdure.method_api.combined import members_of
from perdure.methods.ewc_pp import EWCPlusPlus
from perdure.online.examples import Example, StreamTasks
from perdure.online.stepping import Stepper
from perdure.replay.pooled_rows import row_classes, row_priorities
from perdure.replay.reservoir import Reservoir
from perdure.runs.continuing import needed_state
from perdure.settings.combinations import carried_state, member_sections
from perdure.storage.folder import FISHER_FILE, RunFolder
from perdure.system.errors import InputError
from perdure.system.warning_log import warn
from perdure.tasks.pool import Pool
from perdure.tasks.sequence import TaskView

LEARNER_FORMAT = 2  # which adds any method's state, and a replay buffer, to format 1


def read_state(path: Path) -> dict[str, Any]:
    return needed_state(path, LEARNER_FORMAT, "Online learning")


def fisher_so_far(stepper: Stepper) -> dict[str, Tensor]:
    """What EWC++ would store if it consolidated now. Nothing changes."""
    for method in members_of(stepper.method).values():
        if isinstance(method, EWCPlusPlus):
            term = copy.copy(method.elastic.terms[-1])
            if method.running:
                term.consolidate(stepper.network, method.running, method.gamma, method.directions)
            return term.fisher
    return {}


class InheritedState:
    def __init__(self, stepper: Stepper, folder: RunFolder, adapter: Path, stream_state: dict[str, Any] | None) -> None:
        """`stream_state` is what an earlier stream saved in `adapter`. A run's own is in its checkpoint."""
        self._stepper, self._folder, self._adapter, self._stream_state = stepper, folder, adapter, stream_state
        self._before = folder.read_config()

    @cached_property
    def _state(self) -> dict[str, Any]:
        return self._stream_state or read_state(Checkpoints(self._folder.checkpoints).latest)

    def head_sums(self) -> None:
        if self._stepper.network.heads.are_fitted:
            self._stepper.head_fitter.load_state_dict(self._state["head_sums"])

    def method_state(self, section: Mapping[str, Any]) -> None:
        """Each member goes on from the state that its class left. One that finds none begins as on a later task."""
        stepper, before = self._stepper, self._before["method"]
        known = {old["_target_"] for old in member_sections(before).values()}
        members = list(zip(members_of(stepper.method).values(), member_sections(section).values(), strict=True))
        for name, (method, own) in zip(member_sections(section), members, strict=True):
            if own["_target_"] in known and (self._stream_state is not None or type(method) is not EWCPlusPlus):
                carried = carried_state(before, self._state["method"], section)[0]
                state = tensor_tree.snapshot(carried[name] if name else carried)  # two members may take the same
            elif isinstance(method, EWCPlusPlus) and self._stream_state is None:
                state = self._fisher_of_the_run(method, own)
            else:
                continue
            if state := tensor_tree.moved(state, stepper.context.device):
                method.load_state_dict(self._in_space(state, method) if isinstance(method, EWCPlusPlus) else state)
        if self._stream_state is None or any(own["_target_"] not in known for _, own in members):
            stepper.begin_method()
            for method, _ in members:
                if method.regulariser and not tensor_tree.size_in_bytes(method.state_dict()):
                    name = type(method).__name__
                    lacking = "Fisher" if isinstance(method, EWCPlusPlus) else f"state for {name}"
                    warn(
                        f"{self._folder.path} has no {lacking}, so {name} cannot protect what it has learned. "
                        f"It was trained with method={self._before['choices']['method']}."
                    )

    def _fisher_of_the_run(self, method: EWCPlusPlus, own: Mapping[str, Any]) -> dict[str, Any]:
        """As the state of `method`, from any of its family. The adapter's folder has only one term of one member."""
        before, file = self._before["method"], self._adapter / FISHER_FILE
        family = [old for old in member_sections(before).values() if "space" in old]
        if not (family and file.exists()):
            return {}
        section = max(family, key=lambda old: old["_target_"] == own["_target_"])
        if len(family) > 1 or str(section["_target_"]).endswith(".EWC"):
            terms = carried_state(before, self._state["method"], section)[0]["terms"]
        else:
            fisher = {key: value.clone() for key, value in read_tensors(file).items()}
            network = self._stepper.network
            try:
                anchor = {
                    name: network.get_parameter(name).detach().clone() for name in anchored_names(fisher, network)
                }
            except AttributeError:
                raise InputError(f"{file} belongs to another adapter.") from None
            terms = [{"fisher": fisher, "anchor": anchor}]
        return method.state_dict() | {"space": section["space"], "terms": terms}

    def _in_space(self, state: dict[str, Any], method: EWCPlusPlus) -> dict[str, Any]:
        if state["space"] == method.space:
            return state
        if method.space != "factors":
            raise InputError(
                f"The stored Fisher is for method.space={state['space']}, and can become only one for factors."
            )
        network, terms = self._stepper.network, [ElasticWeights(**term) for term in state["terms"]]
        if state["running"]:
            terms[-1].consolidate(network, state["running"], method.gamma, method.directions)
            self._stepper.tally.unconsolidated = 0
        converted = [{"fisher": as_factors(t.fisher, network, t.anchor), "anchor": t.anchor} for t in terms]
        return state | {"space": "factors", "terms": converted, "running": {}, "steps": 0}

    def buffer(self, tasks: StreamTasks, fingerprints: Mapping[str, str]) -> None:
        """An earlier stream's rows; or else the run's, or a new sample, from the run's training data."""
        context, config = self._stepper.context, self._stepper.config
        if not context.buffer.size:
            return
        stored = self._state.get("replay") if self._before["replay"]["size"] else None
        if stored and self._stream_state is not None:
            context.buffer.load_state_dict(stored)
            context.buffer.offer(context.buffer.rows)  # it may be smaller now
            return
        data = {task.name: task for task in components.load_tasks(config)}
        views = []
        for task in (task for task in tasks.sequence.tasks if task.name in data):
            if data[task.name].fingerprint != fingerprints[task.name]:
                raise InputError(
                    f"The data of task '{task.name}' has changed since the run, so it cannot be rehearsed."
                )
            views.append(TaskView(task.with_rows(data[task.name], context.network, ["train"])))
        pool = Pool(views)
        priorities = row_priorities(pool, stored["seed"] if stored else config.seed)
        kept_enough = stored and context.buffer.size <= self._before["replay"]["size"]
        classes = row_classes(views).__getitem__ if config.replay.balanced else None
        offered = stored["rows"].numpy() if stored and kept_enough else np.arange(len(pool))
        rows = Reservoir(context.buffer.size).offered(offered, priorities.__getitem__, classes).rows
        for number in rows.tolist():
            ((view, batch),) = pool.mixture(np.array([number])).pieces
            ((row, class_name),) = context.kept_rows.rows_of(Example(view.task.name, batch, 1.0))
            context.kept_rows.add(number, row, float(priorities[number]), class_name)
        context.buffer.keep(rows)
