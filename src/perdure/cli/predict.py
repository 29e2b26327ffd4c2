"""`perdure predict`"""

import json
from pathlib import Path

from perdure.cli import _stored
from perdure.errors import InputError


def main(arguments: list[str]) -> None:
    file = ("file", "a table with the task's input columns, a .txt with a row a line, an image or a folder of images")
    parser = _stored.parser("predict", "Print one JSON line with a `prediction` for each row.", file)
    parser.add_argument("--task", metavar="NAME", help="whose head or prompt to use, where the tasks differ in that")
    flags = parser.parse_intermixed_args(arguments)
    folder, config = _stored.opened(flags)

    from perdure.experiment import trained
    from perdure.tasks.new_rows import read_new_rows

    model = trained.load(folder, config, flags.after).to(config.trainer.device())
    rows = list(read_new_rows(flags.file, model.view(flags.task).task))  # a bad row is refused before any output
    if not rows:
        raise InputError(f"{flags.file} has no rows.")
    for row, answer in zip(rows, model.predictions(rows, flags.task), strict=True):
        print(json.dumps(answer | ({"file": str(row)} if isinstance(row, Path) else {})))
