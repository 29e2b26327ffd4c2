"""A run's heads as the last layer of one of transformers' own classifiers."""

import inspect
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from perdure.exporting.input_formats import InputFormat
from perdure.exporting.self_check import SelfCheck
from perdure.exporting.source import ExportSource
from perdure.models.hf.pooled import final_layer
from perdure.system.errors import InputError

REMEDY = "Export it with --onnx. Or add --features for the model without a classifier."


def check_head_is_linear(source: ExportSource) -> None:
    if not source.head_is_linear:
        raise InputError(
            f"transformers' classifiers end in a linear layer, which head={source.config.choices['head']} is not. "
            + REMEDY
        )


def without_labels(network: Any) -> Any:
    """The whole model, from which a classifier class of transformers gives no answer in place of a random one."""
    model = network.whole_model()
    model.config.id2label, model.config.label2id = {}, {}
    return model


def native_classifier(source: ExportSource) -> Any:
    """For `model.pooling=native`, whose backbone is such a classifier less its last layer."""
    network: Any = source.network
    weight, bias = source.last_layer()
    if not network.heads.with_bias and bias.any():
        raise InputError(f"The classifier of {network.source} has no bias, which this head needs. {REMEDY}")
    return _ending_in(network.backbone, network.classifier, weight, bias if network.heads.with_bias else None, source)


def image_classifier(source: ExportSource, inputs: InputFormat, check: SelfCheck, place: Path) -> Any:
    """For another pooling, if the architecture's own classifier happens to read the same features.

    It may read them in parts. DINOv2's reads the first token's state and the mean of the others side by side, and the
    mean of all is a weighted sum of those. So the weights of the parts are fitted to the made-up images.
    """
    from transformers import AutoModelForImageClassification

    network: Any = source.network
    refusal = InputError(
        f"transformers' classifier for {network.source} does not read the features that model.pooling="
        f"{network.pooling} gave this head. {REMEDY}"
    )
    with tempfile.TemporaryDirectory(dir=place) as backbone:
        network.whole_model().save_pretrained(backbone)
        try:
            model = load_saved(AutoModelForImageClassification, backbone, source)
        except ValueError:  # it has no such class
            raise refusal from None
    final = final_layer(model)
    model.set_submodule(final, nn.Identity())
    theirs, ours = run_on(model, source, inputs.arrays(place, check.rows)).logits.double(), check.features.double()
    if theirs.shape[1] % ours.shape[1]:
        raise refusal
    parts = theirs.unflatten(1, (-1, ours.shape[1])).mT.flatten(0, 1)  # [images × width, parts]
    shares = torch.linalg.lstsq(parts, ours.flatten()).solution
    if not (parts @ shares - ours.flatten()).norm() <= 1e-4 * ours.norm():
        raise refusal
    weight, bias = source.last_layer()
    return _ending_in(model, final, torch.cat([share * weight for share in shares.tolist()], dim=1), bias, source)


def _ending_in(model: Any, final: str, weight: Tensor, bias: Tensor | None, source: ExportSource) -> Any:
    layer = nn.Linear(weight.shape[1], len(weight), bias=bias is not None)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    model.set_submodule(final, layer)
    labels = source.view.labels
    model.num_labels, model.config.id2label = len(labels), dict(enumerate(labels))
    model.config.label2id = {label: index for index, label in enumerate(labels)}
    # Pipelines choose between softmax and sigmoid by it.
    model.config.problem_type = f"{'single' if source.has_one_label_a_row else 'multi'}_label_classification"
    return model


def read_back(place: Path, source: ExportSource, inputs: InputFormat) -> Callable[[Sequence[Any]], Tensor]:
    """From rows to the probabilities that transformers gives them, with the classifier that is in `place`."""
    from transformers import AutoModelForImageClassification, AutoModelForSequenceClassification

    reads_text = source.network.tokenizer is not None
    loader = AutoModelForSequenceClassification if reads_text else AutoModelForImageClassification
    model = load_saved(loader, place, source)
    return lambda rows: source.view.task.kind.probabilities(run_on(model, source, inputs.arrays(place, rows)).logits)


def load_saved(loader: Any, place: Path | str, source: ExportSource) -> Any:
    trusted = getattr(source.config.model, "trust_remote_code", False)
    return loader.from_pretrained(place, trust_remote_code=trusted, use_kernels=False)


@torch.no_grad()
def run_on(model: Any, source: ExportSource, arrays: dict[str, Any]) -> Any:
    resized = {"interpolate_pos_encoding": True} if needs_interpolation(model, source) else {}
    return model(**{name: torch.from_numpy(array) for name, array in arrays.items()}, **resized)


def needs_interpolation(model: Any, source: ExportSource) -> bool:
    """Whether transformers must be told that the images have another size than the model's own."""
    is_resized = getattr(source.network, "resized", False)
    return is_resized and "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
