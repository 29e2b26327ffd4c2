"""`perdure export`"""

from perdure._api import open_run
from perdure.cli import _arguments
from perdure.storage.files import absolute


def main(arguments: list[str]) -> None:
    parser = _arguments.of_model("export", "Write the run's model as a PEFT adapter, or as a whole Hugging Face model.")
    parser.add_argument("--out", metavar="DIR", type=absolute, required=True, help="a folder that is not in use")
    parser.add_argument("--task", metavar="HEAD", help="the task whose classifier, adapter or answers it is for")
    parser.add_argument("--merged", action="store_true", help="fold the adapter into the base, and write all of it")
    flags = parser.parse_intermixed_args(arguments)
    folder, config = open_run(flags.run, flags.changes, flags.trust)

    from perdure.exporting.export import export

    note = export(folder, config, flags.out, flags.after, flags.task, flags.merged)
    print(f"Exported to {flags.out}\n{note}".strip())
