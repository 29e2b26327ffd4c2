"""What a stream inherits from the run or stream that it continues: the method's state, the buffer, a head's sums."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from perdure.building import components
from perdure.checkpointing import tensor_tree
from perdure.checkpointing.checkpoints import Checkpoints
from perdure.fisher.conversion import as_factors
from perdure.fisher.elastic import ElasticWeights, anchored_names
from perdure.lora.peft_reader import read_tensors
from perdure.method_api.combined import members_of
from perdure.method_api.method import Method
from perdure.methods.ewc_pp import EWCPlusPlus
from perdure.online.examples import Example, StreamTasks
from perdure.online.stepping import Stepper
from perdure.replay.pooled_rows import row_classes, row_priorities
from perdure.replay.reservoir import Reservoir
from perdure.runs.continuing import member_state, needed_state, new_members, usable_state
from perdure.settings.combinations import member_sections
from perdure.storage.folder import FISHER_FILE, RunFolder
from perdure.system.errors import InputError
from perdure.system.warning_log import warn
from perdure.tasks.pool import Pool
from perdure.tasks.sequence import TaskView


class InheritedState:
    def __init__(
        self, stepper: Stepper, folder: RunFolder, settings: Mapping[str, Any], stream_state: dict[str, Any] | None
    ) -> None:
        """`settings` are the new stream's. `stream_state` is what an earlier stream saved, and None for a run."""
        self._stepper, self._folder, self._settings, self._stream_state = stepper, folder, settings, stream_state
        self._before = folder.read_config()

    @cached_property
    def _stored(self) -> dict[str, Any]:
        """A run's checkpoint is read only if it is needed, as the adapter's folder has all that EWC++ needs."""
        return self._stream_state or needed_state(Checkpoints(self._folder.checkpoints).latest, "Online learning")

    @cached_property
    def _usable(self) -> dict[str, Any]:
        return usable_state(self._stored, self._before, self._settings)

    def load(self, adapter: Path, tasks: StreamTasks, fingerprints: Mapping[str, str]) -> None:
        """Give it all to the stepper. `adapter` is the last adapter's folder, and `fingerprints` are by task."""
        stepper = self._stepper
        if self._stream_state is not None:
            stepper.load_learning_state(self._usable)
        if stepper.context.buffer.size:
            self._load_buffer(tasks, fingerprints)
        if stepper.network.heads.are_fitted:
            stepper.head_fitter.load_state_dict(self._usable["head_sums"])
        self._load_method(adapter / FISHER_FILE)

    def _load_method(self, fisher_file: Path) -> None:
        """Each member goes on from the state that its class left. One that finds none begins as on a later task."""
        stepper, sections = self._stepper, member_sections(self._settings["method"])
        methods = dict(zip(sections, members_of(stepper.method).values(), strict=True))
        new = new_members(self._before["method"], self._settings["method"])
        for name, method in methods.items():
            takes_any_fisher = type(method) is EWCPlusPlus or (isinstance(method, EWCPlusPlus) and name in new)
            if self._stream_state is None and takes_any_fisher:
                state = self._fisher_of_the_run(method, sections[name], fisher_file)
            elif name not in new:
                state = tensor_tree.snapshot(member_state(self._usable["method"], name))  # two may take the same
            else:
                continue
            if state := tensor_tree.moved(state, stepper.context.device):
                method.load_state_dict(self._in_space(state, method) if isinstance(method, EWCPlusPlus) else state)
        if self._stream_state is None or new:
            stepper.begin_method()
            for method in methods.values():
                self._warn_if_it_protects_nothing(method)

    def _warn_if_it_protects_nothing(self, method: Method) -> None:
        if method.regulariser and not tensor_tree.size_in_bytes(method.state_dict()):
            name = type(method).__name__
            lacking = "Fisher" if isinstance(method, EWCPlusPlus) else f"state for {name}"
            warn(
                f"{self._folder.path} has no {lacking}, so {name} cannot protect what it has learned. "
                f"It was trained with method={self._before['choices']['method']}."
            )

    def _fisher_of_the_run(self, method: Method, own: Mapping[str, Any], file: Path) -> dict[str, Any]:
        """A state for EWC++ from any method of the run that had a Fisher. `file` has only one term of one member."""
        family = {name: old for name, old in member_sections(self._before["method"]).items() if "space" in old}
        if not (family and file.exists()):
            return {}
        source, section = max(family.items(), key=lambda item: item[1]["_target_"] == own["_target_"])
        if len(family) > 1 or str(section["_target_"]).endswith(".EWC"):
            terms = member_state(self._stored["method"], source)["terms"]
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
        """`state` with its Fisher in the method's space. Any Fisher can become a diagonal one, and nothing else."""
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

    def _load_buffer(self, tasks: StreamTasks, fingerprints: Mapping[str, str]) -> None:
        """An earlier stream saved its rows. A run saved only their numbers, so they are read from its training data."""
        context, config = self._stepper.context, self._stepper.config
        stored = self._usable.get("replay") if self._before["replay"]["size"] else None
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
