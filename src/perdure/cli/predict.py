"""`perdure predict`"""

import sys
from pathlib import Path

from perdure._api import open_run
from perdure.cli import _arguments
from perdure.storage.files import readable_json
from perdure.system.errors import InputError


def main(arguments: list[str]) -> None:
    file = ("file", "a table with the task's input columns, a .txt with a row a line, an image or a folder of images")
    parser = _arguments.of_model("predict", "Print one JSON line with a `prediction` for each row.", file)
    parser.add_argument("--task", metavar="NAME", help="whose head or prompt to use, where the tasks differ in that")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, help="how much a language model may write")
    parser.add_argument(
        "--temperature", metavar="T", type=float, default=0.0, help="sample what it writes; 0 is greedy"
    )
    parser.add_argument("--seed", type=int, default=0, help="for sampling")
    flags = parser.parse_intermixed_args(arguments)
    folder, config = open_run(flags.run, flags.changes, flags.trust)

    from perdure.inference import loading
    from perdure.system.seeding import reseed
    from perdure.tasks.new_rows import read_new_rows

    model = loading.load(folder, config, flags.after, device=config.trainer.device())
    names = getattr(config.benchmark, "columns", None)
    # All at once, so that a bad one is refused before any output.
    rows = list(read_new_rows(flags.file, model.rows_view(flags.task).task, names, config.benchmark.rules_version))
    if not rows:
        raise InputError(f"{flags.file} has no rows.")
    reseed(flags.seed, "predict")
    answers = model.predictions(rows, flags.task, max_new_tokens=flags.max_new_tokens, temperature=flags.temperature)
    for row, answer in zip(rows, answers, strict=True):
        line = answer | ({"file": str(row)} if isinstance(row, Path) else {})
        print(readable_json(line, sys.stdout.encoding))
