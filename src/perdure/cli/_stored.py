"""The arguments that every command on a stored run takes."""

import argparse
from typing import TYPE_CHECKING

from perdure.storage.files import absolute

if TYPE_CHECKING:
    from perdure.building.config import RunConfig
    from perdure.storage.folder import RunFolder


def parser(command: str, description: str, *positionals: tuple[str, str]) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(f"perdure {command}", description=description)
    for name, explanation in (("run", "a run's folder"), *positionals):
        made.add_argument(name, metavar=name.upper(), type=absolute, help=explanation)
    made.add_argument(
        "changes", metavar="KEY=VALUE", nargs="*", help="where data or the model now is, or trainer.accelerator"
    )
    made.add_argument("--after", metavar="TASK", help="the model as it was after this task, not after the last")
    made.add_argument("--trust", action="store_true", help="run code that the folder names from outside perdure")
    return made


def opened(flags: argparse.Namespace) -> tuple["RunFolder", "RunConfig"]:
    from perdure._api import open_run

    return open_run(flags.run, flags.changes, flags.trust)
