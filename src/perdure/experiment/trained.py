"""A run's trained model, rebuilt from its folder without its data."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from perdure.errors import InputError, check_range, suggest
from perdure.experiment import base
from perdure.experiment.adapter_folder import About
from perdure.experiment.config import RunConfig
from perdure.lora.inject import remove
from perdure.lora.peft_reader import attach, read_adapter
from perdure.models.network import Network, running_statistics
from perdure.results.folder import ABOUT_FILE, BACKBONE_FILE, RunFolder, resume_command
from perdure.seeding import borrowed_generators
from perdure.tasks.generative import Generation, LanguageModelling
from perdure.tasks.new_rows import new_rows
from perdure.tasks.sequence import Task, TaskView
from perdure.training import tensor_tree
from perdure.training.checkpoints import Checkpoints
from perdure.training.scoring import Scorer
from perdure.training.state import load_weights
from perdure.warning_log import warn

_ROWS_AT_A_TIME = 4096


class TrainedModel(nn.Module):
    """What `perdure.load` returns. `backbone` is the adapted model itself, and `tokenizer` its tokenizer."""

    def __init__(self, network: Network, about: About, config: RunConfig, adapters: Mapping[str, Path]) -> None:
        """`adapters` holds the folder of each task, if each has its own."""
        super().__init__()
        self._config, self._adapters, self._serving = config, adapters, about.folder
        self.network = network
        self.about = about
        self.scorer = Scorer(network, config.trainer, config.train.eval_batch_size)
        self.eval()

    @property
    def tasks(self) -> list[str]:
        return [task.name for task in self.about.sequence.tasks]

    @property
    def backbone(self) -> nn.Module:
        return self.network.backbone

    @property
    def tokenizer(self) -> Any:
        return self.network.tokenizer

    def labels(self, task: str | None = None) -> list[str]:
        """What the columns of `forward`'s output stand for."""
        return self.view(task).labels

    def forward(self, x: Tensor | None = None, task: str | None = None, **inputs: Tensor) -> Tensor:
        """Logits: of the task's head for a tokenizer's or image processor's tensors, or for an MLP's `x`.

        For a model that answers in words, the logits of the next token at every position.
        """
        if self.network.generative:
            self.serve(task)
            return self.backbone(**inputs).logits
        return self.view(task).outputs(self.network, inputs if x is None else {"x": x})

    def predict(self, rows: Iterable[Any], task: str | None = None, **writing: Any) -> list[Any]:
        """A prediction for each row: a text, an image or its path, a list of numbers, or a dict of columns.

        A model that answers in words takes `max_new_tokens`, and a `temperature` at which to sample.
        """
        if isinstance(rows, str | Mapping):
            raise InputError("predict takes a list of rows. Put a single row in a list.")
        return [row["prediction"] for row in self.predictions(rows, task, **writing)]

    def predictions(
        self,
        rows: Iterable[Any],
        task: str | None = None,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
    ) -> Iterator[dict[str, Any]]:
        """Like `predict`, but lazily, and each with its `probability` where there is one."""
        view, source, truncated = self.view(task), iter(rows), 0
        check_range("max_new_tokens", max_new_tokens, at_least=1)
        check_range("temperature", temperature, at_least=0)
        if max_new_tokens or temperature:
            if not isinstance(objective := view.task.objective, Generation):
                raise InputError("A temperature and a number of new tokens are for a model that answers in words.")
            if self.network.positions is not None and (max_new_tokens or 0) >= self.network.positions:
                raise InputError(f"This model takes {self.network.positions} tokens in all. Ask for fewer new ones.")
            length = max_new_tokens or objective.max_new_tokens
            view.task = replace(view.task, objective=replace(objective, max_new_tokens=length, temperature=temperature))
        while chunk := list(islice(source, _ROWS_AT_A_TIME)):
            self.serve(task)  # another call may have come between two chunks
            given = new_rows(view.task, chunk, self.about.shape, self._config.benchmark.rules_version)
            encoded = view.task.objective.encode(given, self.network)
            truncated += encoded.truncated_rows()
            size = self.scorer.batch_size
            for indices in np.split(np.arange(len(encoded)), range(size, len(encoded), size)):
                batch = encoded.batch(indices).to(self.scorer.device)
                with self.scorer.inference():
                    outputs = partial(view.outputs, self.network, batch.inputs)
                    answers = view.task.objective.predict(self.network, batch, outputs, view.labels)
                yield from answers
        if truncated:
            warn("%d rows were truncated to fit model.max_length.", truncated)

    def view(self, task: str | None) -> TaskView:
        """How the model meets new rows of a task. It need not be named if that is the same for all."""
        sequence = self.about.sequence
        views = {t.name: sequence.scoring_view(i, len(sequence.tasks)) for i, t in enumerate(sequence.tasks)}
        usable = {name: replace(v, task=_for_new_rows(v.task)) for name, v in views.items() if v is not None}
        if task is not None:
            if task not in usable:
                raise InputError(f"This model has not learned a task '{task}'. {suggest(task, usable)}")
            self.serve(task)
            return usable[task]
        self.serve(None)
        if len({repr(_manner(view)) for view in usable.values()}) > 1:
            raise InputError(f"This model treats its tasks differently, so name one with --task: {', '.join(usable)}.")
        return max(usable.values(), key=lambda view: getattr(view.task.objective, "max_new_tokens", 0))

    def serve(self, task: str | None) -> None:
        """Put this task's weights in place, if each task has its own."""
        if len(self._adapters) < 2:
            return
        if task is None or task not in self._adapters:
            raise InputError(f"Each task has its own adapter, so name one with --task: {', '.join(self._adapters)}.")
        if self._serving != self._adapters[task]:
            with borrowed_generators():
                _put_weights(self.network, self._adapters[task], self._config)
                About.read(self._adapters[task]).load_heads(self.network)
            self._serving = self._adapters[task]
            self.eval()


def _for_new_rows(task: Task) -> Task:
    if isinstance(task.objective, LanguageModelling):
        return replace(task, objective=task.objective.continuation(), columns={"prompt": task.columns["text"]})
    return task


def _manner(view: TaskView) -> Any:
    objective, prompt = view.task.objective, None
    if isinstance(objective, Generation):
        prompt = objective.template, {k: v for k, v in objective.constants.items() if f"{{{k}}}" in objective.template}
    return view.heads, view.task.transform, view.task.columns, prompt


def adapter_after(folder: RunFolder, task: str | None) -> Path:
    """The adapter saved after `task`; unnamed, after the last task of a finished run."""
    result = folder.read_result() or {}
    if "online" in result:
        if task is not None:
            raise InputError(f"{folder.path} has learned online, and keeps only its latest adapter. Leave --after out.")
        return folder.latest_adapter
    rows = enumerate(zip(result.get("tasks", []), result.get("matrix", []), strict=False))
    done = {name: index for index, (name, row) in rows if row[index] is not None}
    if task is None and result.get("status") != "finished":
        if folder.latest_adapter.exists():
            warn("%s has not finished. This is its model as it was when the run was last stopped.", folder.path)
            return folder.latest_adapter
        earlier = f", or name a task that it has learned with --after: {', '.join(done)}" if done else ""
        raise InputError(f"{folder.path} has not finished. Finish it with `{resume_command(folder.path)}`{earlier}.")
    if task is not None and task not in done:
        raise InputError(f"{folder.path} has no adapter from after a task '{task}'. {suggest(task, done)}")
    name = list(done)[-1] if task is None else task
    return folder.adapter(done[name], name)


def load(folder: RunFolder, config: RunConfig, after: str | None = None, adapter: Path | None = None) -> TrainedModel:
    """On the CPU. `adapter` replaces the run's own, and its heads too if it brings any."""
    own = About.read(adapter_after(folder, after))
    with borrowed_generators():
        network, _ = base.build(config, own.shape, base.Made.read(folder))
        found = base.fingerprint(network)
        base.check_unchanged(own.content["base"], found)
        about, weights = own, adapter or own.folder
        if adapter is not None and (adapter / ABOUT_FILE).exists():
            about = About.read(adapter)
            if about.content["base"] != found:
                raise InputError(f"{adapter} was trained on another base model than {folder.path}.")
        unplaced = _put_weights(network, weights, config)
        if unplaced and about is own:
            warn("%s also holds %s, which is not used: the heads are the run's own.", weights, unplaced[0])
        about.load_heads(network)
        if adapter is None and "changed_base" not in own.content and not (own.folder / BACKBONE_FILE).exists():
            _recover_statistics(network, folder, own)
    separate = own.sequence.tasks if own.content["adapter_per_task"] and adapter is None else []
    return TrainedModel(
        network, about, config, {task.name: folder.adapter(i, task.name) for i, task in enumerate(separate)}
    )


def _recover_statistics(network: Network, folder: RunFolder, about: About) -> None:
    """Adapters of format 1 lack the BatchNorm statistics that moved in their run. Its checkpoint has the last ones."""
    layers = set(running_statistics(network.backbone))
    live = {
        name: buffer
        for path, layer in network.named_modules()
        if layer in layers
        for name, buffer in layer.named_buffers(path)
    }
    if not live:
        return
    with suppress(tensor_tree.DamagedFile):
        stored = tensor_tree.read(Checkpoints(folder.checkpoints).latest)
        if (stored["task"], stored["phase"]) == (len(about.sequence.tasks), "waiting"):
            moved = {name: stored["weights"][name] for name in live if not live[name].equal(stored["weights"][name])}
            load_weights({name: live[name] for name in moved}, moved)
            network.changed_base |= moved.keys()
            return
    warn(f"{about.folder} lacks the BatchNorm statistics that it was scored with, so it will not score as it did.")


def _put_weights(network: Network, place: Path, config: RunConfig) -> list[str]:
    """Returns the names of an adapter's tensors for which the model has no place."""
    if (place / BACKBONE_FILE).exists():
        About.read(place).load_backbone(network)
        base.lower_precision(network, config.trainer.precision)
        return []
    adapter = read_adapter(place, getattr(config.adapter, "alpha", None))
    remove(network.backbone)
    unplaced = attach(network.backbone, adapter)
    base.lower_precision(network, config.trainer.precision)
    return unplaced
