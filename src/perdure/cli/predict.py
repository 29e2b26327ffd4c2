"""`perdure predict`"""

import re
import sys
from pathlib import Path

from perdure._api import open_run
from perdure.cli import _arguments
from perdure.storage.files import absolute, readable_json
from perdure.system.errors import InputError

_FILE = (
    "a table with the task's input columns, a .txt with a row a line, an image or a folder of images. "
    "Without it, or with -, standard input is read"
)


def main(arguments: list[str]) -> None:
    parser = _arguments.of_model("predict", "Print one JSON line with a `prediction` for each row.", optional=_FILE)
    parser.add_argument("--task", metavar="NAME", help="whose head or prompt to use, where the tasks differ in that")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, help="how much a language model may write")
    parser.add_argument(
        "--temperature", metavar="T", type=float, default=0.0, help="sample what it writes; 0 is greedy"
    )
    parser.add_argument("--seed", type=int, default=0, help="for sampling")
    flags = parser.parse_intermixed_args(arguments)
    if flags.file and re.match(r"[+~]*[a-z_.]+=", flags.file) and not Path(flags.file).exists():
        flags.file, flags.changes = None, [flags.file, *flags.changes]
    if flags.file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("Name a file of rows, or pipe them in. To type them, give - as the file and end with Ctrl-D.")
    folder, config = open_run(flags.run, flags.changes, flags.trust)

    from perdure.inference import loading
    from perdure.system.seeding import reseed
    from perdure.tasks.new_rows import read_new_rows

    model = loading.load(folder, config, flags.after, device=config.trainer.device())
    task, file = model.rows_view(flags.task).task, _file(flags.file)
    names = getattr(config.benchmark, "columns", None)
    # All at once, so that a bad one is refused before any output.
    rows = list(read_new_rows(file, task, names, config.benchmark.rules_version))
    if not rows:
        raise InputError(f"{file} has no rows.")
    reseed(flags.seed, "predict")
    answers = model.predictions(rows, flags.task, max_new_tokens=flags.max_new_tokens, temperature=flags.temperature)
    for row, answer in zip(rows, answers, strict=True):
        line = answer | ({"file": str(row)} if isinstance(row, Path) else {})
        print(readable_json(line, sys.stdout.encoding))


def _file(name: str | None) -> Path:
    """A pipe is read now, be it standard input or a named one, such as a shell's <(…)."""
    from perdure.data.reading.piped import PipedFile

    if name is None or name in ("-", "/dev/stdin"):
        return PipedFile.holding(sys.stdin.buffer.read())
    path = absolute(name)
    return PipedFile.holding(path.read_bytes(), name) if path.is_fifo() else path
