"""The model that an export is made from, with what every format needs to know of its classifier."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from perdure.building.config import RunConfig
from perdure.heads.base import CosineHead, LinearHead
from perdure.heads.closed_form import KernelDiscriminant, LinearDiscriminant, NearestMean
from perdure.inference import loading
from perdure.inference.classifier import Classifier
from perdure.inference.model import TrainedModel
from perdure.models.loading.quantized import unquantize
from perdure.models.network import Network
from perdure.state.adapter_folder import AdapterFolder
from perdure.storage.folder import RunFolder
from perdure.system.errors import InputError
from perdure.tasks.kinds.base import Classification
from perdure.tasks.sequence import Task, TaskView


@dataclass
class ExportSource:
    folder: RunFolder
    config: RunConfig
    saved: AdapterFolder
    after: str | None
    task: str | None
    features_only: bool  # whether the user has asked for the backbone without a classifier

    @cached_property
    def model(self) -> TrainedModel:
        """In float32, since bfloat16 would round much of a small update away when that is merged."""
        model = loading.load(self.folder, self.config, self.after)
        unquantize(model.network)
        model.network.float().base_dtype = torch.float32
        return model

    @property
    def network(self) -> Network:
        return self.model.network

    @property
    def tasks(self) -> list[Task]:
        """The one that was named, or else all."""
        return [known for known in self.saved.sequence.tasks if self.task in (None, known.name)]

    @property
    def has_labels(self) -> bool:
        """Whether it has heads that give labels, and not numbers or words."""
        return bool(self.saved.sequence.head_labels) and all(task.kind.has_labels for task in self.tasks)

    @property
    def is_one_classifier(self) -> bool:
        """Whether a classifier is wanted, and it is clear which: each task may have its own."""
        is_clear = self.saved.sequence.scenario != "task" or len(self.tasks) == 1
        return self.has_labels and is_clear and not self.features_only

    @cached_property
    def view(self) -> TaskView:
        return self.model.view(self.tasks[-1].name)

    @cached_property
    def classifier(self) -> Classifier:
        """From features to the probabilities that `predict` gives."""
        return self.model.classifier(self.tasks[-1].name)

    @property
    def has_one_label_a_row(self) -> bool:
        return type(self.view.task.kind) is Classification

    @property
    def head_is_linear(self) -> bool:
        head = self.config.head
        return type(head) in (LinearHead, NearestMean, LinearDiscriminant) or (
            type(head) is KernelDiscriminant and head.width == 0
        )

    @torch.no_grad()
    def last_layer(self) -> tuple[Tensor, Tensor]:
        """The weight [labels, inputs] and the bias [labels] that give the calibrated logits.

        For `head=cosine` they apply to normalised features, and for a head with a projection to expanded ones.
        """
        if self.view.merged:
            raise InputError(
                "Labels of this trained head were merged, so that no single layer gives their scores. "
                "Export it with --onnx."
            )
        parts = [self.network.heads.named(name).state_dict() for name in self.view.heads]
        weight = torch.cat([part["weight"] for part in parts])
        bias = torch.cat([part.get("bias", weight.new_zeros(len(part["weight"]))) for part in parts])
        if isinstance(head := self.config.head, CosineHead) and not head.align:
            weight = head.scale * F.normalize(weight, dim=1)
        kept = slice(None) if self.view.kept is None else self.view.kept
        return weight[kept] / self.classifier.temperature, bias[kept] / self.classifier.temperature
