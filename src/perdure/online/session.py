"""A run opened for online learning, and the run folder that it is saved as. For one thread at a time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from perdure.errors import InputError
from perdure.experiment import adapter_folder, base, trained
from perdure.experiment.config import parse
from perdure.experiment.parts import Parts
from perdure.fisher.conversion import as_factors
from perdure.fisher.elastic import ElasticWeights, anchored_names
from perdure.lora import lora_layers
from perdure.lora.peft_reader import read_tensors
from perdure.online.examples import StreamTasks
from perdure.online.settings import Stream, stream_settings
from perdure.online.stepping import Stepper
from perdure.results.files import check_format
from perdure.results.folder import FISHER_FILE, LEARNER_FILE, RunFolder
from perdure.results.record import Record
from perdure.schema import component
from perdure.training import tensor_tree
from perdure.training.checkpoints import Checkpoints
from perdure.training.state import settle_base
from perdure.warning_log import collected, warn

FORMAT = 1


class Session:
    def __init__(self, path: Path, overrides: Sequence[str], trust: bool) -> None:
        with collected() as self._warnings:
            self._open(path, overrides, trust)

    def _open(self, path: Path, overrides: Sequence[str], trust: bool) -> None:
        folder = RunFolder(path)
        self._settings = stream_settings(folder, overrides, trust)
        self.config, self.stream = parse(self._settings), component("online", Stream, self._settings["online"])
        place = trained.adapter_after(folder, None)
        if adapter_folder.About.read(place).content["adapter_per_task"]:
            raise InputError(f"{path} has an adapter for each task, and online learning updates one for all.")
        model = trained.load(folder, self.config)
        self.network, self.about = model.network, model.about
        self.config.method.check(self.network)
        settle_base(self.network)
        if self.config.trainer.compile:
            warn("trainer.compile has no effect in online learning.")
        for layer in lora_layers(self.network).values():
            layer.dropout = getattr(self.config.adapter, "dropout", 0.0)
        self._made, self._result = base.Made.read(folder), folder.read_result() or {}
        self.tasks = StreamTasks(self.config, self.network, self.about.sequence, self.about.shape)
        self.about = replace(self.about, sequence=self.tasks.sequence)
        self.stepper = Stepper(self.network, self.config, self.stream).to(self.config.trainer.device())
        #: Of the examples that reached no step.
        self.unused = Counter({"skipped": 0, "dropped": 0, "malformed": 0})
        if "online" in self._result:
            self._take_up(_read(place / LEARNER_FILE))
        else:
            self._protect(self._stored_fisher(folder, place))

    def write(self, folder: RunFolder, statistics: dict[str, Any]) -> None:
        """The weights and the learner's state are in one adapter folder, and so are replaced together."""
        stepper, tasks, content = self.stepper, self.tasks, self.about.content
        stepper.weights()
        settings = self._settings | {"method": self._settings["method"] | {"strength": stepper.method.strength}}
        folder.write_config(settings | {"out": str(folder.path)})
        made = self._made or base.Made({})
        made.write(folder)
        state = {"format": FORMAT, "unused": dict(self.unused), "open": tasks.open, "current": tasks.current}
        files = {LEARNER_FILE: tensor_tree.to_bytes(state | stepper.learning_state())}
        if fisher := stepper.fisher():
            files[FISHER_FILE] = tensor_tree.flat_bytes(fisher)
        parts = Parts(tasks.sequence, self.network, self.about.shape, content["base"], made, content["beyond_peft"])
        adapter_folder.save(folder.latest_adapter, parts, len(tasks.sequence.tasks), stepper.method, files)

        environment, tally, learned = self._result["environment"], stepper.tally, tasks.sequence.tasks
        record = Record(
            self.stream.seed,
            [task.name for task in learned],
            [task.objective.metric for task in learned],
            self._result["higher_is_better"],
            rows={},
            environment=environment | {"data": environment["data"] | tasks.fingerprints},
            steps={"taken": tally.steps, "skipped": tally.skipped_steps, "clipped": tally.clipped_steps},
            warnings=list(dict.fromkeys([*self._result.get("warnings", ()), *self._warnings])),
        )
        folder.write_result(record.result("finished") | {"online": statistics})

    def _take_up(self, stored: dict[str, Any]) -> None:
        self.unused, self.tasks.open, self.tasks.current = Counter(stored["unused"]), stored["open"], stored["current"]
        self.stepper.load_learning_state(stored)
        self._protect(stored["method"])

    def _stored_fisher(self, folder: RunFolder, place: Path) -> dict[str, Any]:
        """As a method's state. Only the checkpoint has all of the terms that `ewc` keeps."""
        before = folder.read_config()
        if "space" not in before["method"] or not (place / FISHER_FILE).exists():
            warn("%s has no Fisher, so nothing protects what it has learned.", folder.path)
            return {}
        if str(before["method"]["_target_"]).endswith(".EWC"):
            terms = _read(Checkpoints(folder.checkpoints).latest)["method"]["terms"]
        else:
            fisher = {key: value.clone() for key, value in read_tensors(place / FISHER_FILE).items()}
            weights = dict(self.network.named_parameters())
            try:
                anchor = {name: weights[name].detach().clone() for name in anchored_names(fisher, self.network)}
            except (KeyError, AttributeError):
                raise InputError(f"{place / FISHER_FILE} belongs to another adapter.") from None
            terms = [{"fisher": fisher, "anchor": anchor}]
        return {"space": before["method"]["space"], "terms": terms, "running": {}, "steps": 0}

    def _protect(self, stored: dict[str, Any]) -> None:
        method = self.stepper.method
        if not stored:
            return
        stored = tensor_tree.map_tensors(stored, lambda tensor: tensor.to(self.stepper.device))
        if stored["space"] != method.space:
            if method.space != "factors":
                raise InputError(
                    f"The stored Fisher is for method.space={stored['space']}, and can become only one for factors."
                )
            terms = [ElasticWeights(**term) for term in stored["terms"]]
            if stored["running"]:
                terms[-1].consolidate(self.network, stored["running"], method.gamma, method.directions)
                self.stepper.tally.unconsolidated = 0
            converted = [{"fisher": as_factors(t.fisher, self.network, t.anchor), "anchor": t.anchor} for t in terms]
            stored = {"space": "factors", "terms": converted, "running": {}, "steps": 0}
        method.load_state_dict(stored)


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = tensor_tree.read(path)
    except tensor_tree.DamagedFile as error:
        raise InputError(f"Online learning needs {path}, which is missing or damaged ({error}).") from None
    check_format(path, stored, FORMAT)
    return stored
