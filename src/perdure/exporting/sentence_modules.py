"""A run's pooling and head as modules of sentence-transformers, whose `encode` then gives the probabilities.

They are a few small files beside a transformers model, in the layout that all versions of that library read.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from perdure.checkpointing.tensor_tree import flat_bytes
from perdure.exporting.input_formats import InputFormat
from perdure.exporting.source import ExportSource
from perdure.exporting.transformers_classifier import REMEDY, load_saved, run_on
from perdure.heads.base import CosineHead
from perdure.heads.closed_form import RanPAC
from perdure.lora.peft_reader import read_tensors
from perdure.storage.files import to_json
from perdure.system.errors import InputError

_Module = tuple[str, dict[str, Any], dict[str, Tensor]]  # its class, its config and its tensors


def check_can_hold(source: ExportSource) -> None:
    network: Any = source.network
    if not (source.head_is_linear or type(source.config.head) in (CosineHead, RanPAC)):
        raise InputError(
            f"Neither transformers nor sentence-transformers has the layers of head={source.config.choices['head']}. "
            "Export it with --onnx, or train with head=lda. Or add --features for the model without a classifier."
        )
    if network.encoder_only or network.tower or network.pooling == "native":
        raise InputError(f"sentence-transformers would not read {network.source} as this run did. {REMEDY}")


def write(place: Path, source: ExportSource) -> None:
    """Add them to the model in `place`."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config, tensors) in enumerate(_modules(source), start=1):
        folder = place / f"{number}_{kind}"
        folder.mkdir()
        if config:
            (folder / "config.json").write_text(to_json(config))
        if tensors:
            (folder / "model.safetensors").write_bytes(flat_bytes(tensors))
        path = {"path": folder.name, "type": f"sentence_transformers.models.{kind}"}
        listed.append({"idx": number, "name": str(number), **path})
    (place / "modules.json").write_text(to_json(listed))
    settings = {"max_seq_length": source.network.text.max_length, "do_lower_case": False}
    (place / "sentence_bert_config.json").write_text(to_json(settings))


def _modules(source: ExportSource) -> list[_Module]:
    network: Any = source.network
    by_first_token = network.pooling == "cls"
    pooling = {"pooling_mode_cls_token": by_first_token, "pooling_mode_mean_tokens": not by_first_token}
    modules: list[_Module] = [("Pooling", {"word_embedding_dimension": network.width, **pooling}, {})]
    if isinstance(source.config.head, CosineHead):
        modules.append(("Normalize", {}, {}))
    if isinstance(source.config.head, RanPAC):
        modules.append(_dense(network.heads.projection.T.contiguous(), None, "ReLU"))
    return [*modules, _dense(*source.last_layer(), "Softmax" if source.has_one_label_a_row else "Sigmoid")]


def _dense(weight: Tensor, bias: Tensor | None, activation: str) -> _Module:
    config = {"in_features": weight.shape[1], "out_features": len(weight), "bias": bias is not None}
    tensors = {"linear.weight": weight} | ({} if bias is None else {"linear.bias": bias})
    return "Dense", config | {"activation_function": f"torch.nn.modules.activation.{activation}"}, tensors


def read_back(place: Path, source: ExportSource, inputs: InputFormat) -> Callable[[Sequence[Any]], Tensor]:
    """From rows to what the files in `place` compute, without sentence-transformers, which perdure does not need."""
    from transformers import AutoModel

    model = load_saved(AutoModel, place, source)
    folders = [place / module["path"] for module in json.loads((place / "modules.json").read_text())[1:]]

    def probabilities_of(rows: Sequence[Any]) -> Tensor:
        arrays = inputs.arrays(place, rows)
        x = run_on(model, source, arrays).last_hidden_state
        for folder in folders:
            x = _apply(folder, x, x.new_tensor(arrays["attention_mask"])[..., None])
        return x

    return probabilities_of


def _apply(folder: Path, x: Tensor, mask: Tensor) -> Tensor:
    if folder.name.endswith("Normalize"):
        return F.normalize(x, dim=1)
    config = json.loads((folder / "config.json").read_text())
    if folder.name.endswith("Pooling"):
        return x[:, 0] if config["pooling_mode_cls_token"] else (x * mask).sum(1) / mask.sum(1)
    tensors = read_tensors(folder / "model.safetensors")
    x = F.linear(x, tensors["linear.weight"], tensors.get("linear.bias"))
    activation = config["activation_function"].rpartition(".")[2]
    return x.softmax(1) if activation == "Softmax" else getattr(nn, activation)()(x)
