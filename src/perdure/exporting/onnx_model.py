"""`export --onnx`: one graph from a tokenizer's or an image processor's outputs, or from numbers, to probabilities.

It takes any number of rows and computes in float32. Token inputs are int64, numbers float32 and categories strings,
spelled as in `columns.json`. For an MLP or a user's module, the image processor only divides by 255, so images must
have the size and colours that were trained on.

`perdure predict` also strips the white space round a text, turns a photo upright by its EXIF tag, and puts white behind
a transparent image. A server must do the same where its rows need it. ONNX Runtime reports its use to Microsoft unless
`ORT_DISABLE_TELEMETRY=1` is set.

The graph is traced, so a module may not branch on its input or call `len()` on it. A task that rotates its images is
refused, and so is `method=routed` without `--task`.
"""

import os
import warnings
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from perdure.exporting.input_formats import Arrays, InputFormat, input_format
from perdure.exporting.self_check import SelfCheck
from perdure.exporting.source import ExportSource
from perdure.exporting.table_inputs import TableColumns
from perdure.lora import lora_layers
from perdure.lora.layer import tied_parameters
from perdure.models.hf.model import quiet_transformers
from perdure.models.network import Network
from perdure.storage.files import to_json
from perdure.system.errors import InputError, is_out_of_memory, one_line

MODEL_FILE, LABELS_FILE, OUTPUT = "model.onnx", "labels.json", "probabilities"
#: Of the graph's inputs and output, and of the files beside it. It is `perdure_format` in the model's metadata.
FORMAT = 1
_OPSET = 18
_REMEDY = (
    "An ONNX graph is traced, so it cannot hold a model whose Python code depends on the values or the len() of its "
    "inputs. Try --merged, or use the run with perdure.load or `perdure predict`."
)


def write(place: Path, source: ExportSource) -> str:
    _check_can_be_exported(source)
    inputs = input_format(source) if source.saved.shape.table is None else TableColumns(source)
    check = SelfCheck(source, inputs.made_up_rows())
    inputs.write(place)
    (place / LABELS_FILE).write_text(to_json(source.view.labels))
    example = inputs.arrays(place, check.rows[1:3])
    _trace(place / MODEL_FILE, source, inputs, inputs.arrays_to_trace(example))
    _declare_inputs_and_output(place / MODEL_FILE, inputs, example, len(source.view.labels))
    session = cache(partial(_session, place / MODEL_FILE))  # opened within the check, which reports a failure
    return check.verify(lambda rows: session().run([OUTPUT], inputs.arrays(place, rows))[0], _REMEDY)


def _check_can_be_exported(source: ExportSource) -> None:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("--onnx needs onnx and onnxruntime: pip install 'perdure[onnx]'")
    if not source.saved.sequence.head_labels:
        raise InputError(
            "--onnx is for a classifier with a head, and this model answers in words. Export it with --merged. "
            "Or, if its tasks have labels, train it with model.head=linear."
        )
    if not source.has_labels:
        raise InputError("--onnx is for a classifier, and this model predicts numbers. Export it with --merged.")
    source.model.view(source.task)  # which asks for --task if the tasks differ


class _WholeModel(nn.Module):
    def __init__(self, source: ExportSource, inputs: InputFormat, names: list[str]) -> None:
        super().__init__()
        self.network, self.classifier = source.network, source.classifier
        self._inputs, self._names = inputs, names

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = self._inputs.network_inputs(dict(zip(self._names, tensors, strict=True)))
        return self.classifier(self.network.features(inputs))


def _trace(file: Path, source: ExportSource, inputs: InputFormat, example: Arrays) -> None:
    """With torch's tracer, which takes a tenth of the time of torch.export, and follows hooks and exceptions."""
    whole = _WholeModel(source, inputs, list(example)).eval().requires_grad_(False)
    tensors = tuple(map(torch.from_numpy, example.values()))
    _simplify(source.network)
    axes = dict.fromkeys(example, inputs.free_axes) | {OUTPUT: {0: "rows"}}
    try:
        # The tracer warns of every condition on a shape. The self-check finds those that matter.
        with torch.no_grad(), warnings.catch_warnings(action="ignore"), quiet_transformers():
            whole(*tensors)  # which fills what `_simplify` keeps
            torch.onnx.export(
                whole,
                tensors,
                str(file),
                dynamo=False,
                input_names=list(example),
                output_names=[OUTPUT],
                dynamic_axes=axes,
                opset_version=_OPSET,
            )
    except Exception as error:  # whatever the model's own code raises when it is traced
        if is_out_of_memory(error) or isinstance(error, OSError):
            raise
        raise InputError(f"This model cannot be written as ONNX ({one_line(error)}). {_REMEDY}") from None


def _simplify(network: Network) -> None:
    """Change how the network computes, but not what, so that its graph is smaller and needs only usual operators."""
    tied = tied_parameters(network)
    for layer in lora_layers(network).values():
        if layer.base.weight not in tied:
            layer.merge()
    for module in network.modules():
        if "interpolate_pos_encoding" in vars(module):  # all images have one size, so they share their positions
            vars(module)["interpolate_pos_encoding"] = partial(_once, module.interpolate_pos_encoding, [])


def _once(function: Any, results: list[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if not results:
        results.append(function(*args, **kwargs).detach())
    return results[0]


def _declare_inputs_and_output(file: Path, inputs: InputFormat, example: Arrays, labels: int) -> None:
    """The tracer leaves out an input that the model ignores, but a user passes on all that the tokenizer gives."""
    import onnx

    model = onnx.load(file, load_external_data=False)
    for position, node in enumerate(inputs.leading_nodes()):
        model.graph.node.insert(position, node)
    if any(node.domain == "ai.onnx.ml" for node in model.graph.node):
        model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 2))
    del model.graph.input[:], model.graph.output[:]
    for name, array in example.items():
        shape = [inputs.free_axes.get(axis, size) for axis, size in enumerate(array.shape)]
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    model.graph.output.append(onnx.helper.make_tensor_value_info(OUTPUT, onnx.TensorProto.FLOAT, ["rows", labels]))
    model.metadata_props.add(key="perdure_format", value=str(FORMAT))
    onnx.save(model, file)


def _session(file: Path) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it would report each session to Microsoft
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # it raises its errors too
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
