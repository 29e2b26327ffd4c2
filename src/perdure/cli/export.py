"""`perdure export`"""

from perdure._api import open_run
from perdure.cli import _arguments
from perdure.storage.files import absolute


def main(arguments: list[str]) -> None:
    description = "Write the run's model for use without perdure. By default, as a PEFT adapter."
    parser = _arguments.of_model("export", description)
    parser.add_argument("--out", metavar="DIR", type=absolute, required=True, help="a folder that is not in use")
    parser.add_argument("--task", metavar="HEAD", help="the task whose classifier, adapter or answers it is for")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--onnx", action="store_true", help="any classifier, as one graph that gives probabilities")
    formats.add_argument(
        "--merged", action="store_true", help="a whole model, for transformers or sentence-transformers"
    )
    parser.add_argument("--features", action="store_true", help="leave the classifier out: a feature extractor")
    flags = parser.parse_intermixed_args(arguments)
    if flags.features and flags.onnx:
        parser.error("--onnx always writes a classifier. Use --features with --merged.")
    folder, config = open_run(flags.run, flags.changes, flags.trust)

    from perdure.exporting.export import ExportRequest, export

    chosen = "onnx" if flags.onnx else "merged" if flags.merged else "adapter"
    note = export(folder, config, ExportRequest(flags.out, chosen, flags.after, flags.task, flags.features))
    print(f"Exported to {flags.out}\n{note}".strip())
