"""The arguments that `plan` and `fetch` share with `run`, and the jobs that they stand for."""

import argparse

from hydra.types import RunMode

from perdure.configuration.loader import Loader
from perdure.configuration.quoting import quoted
from perdure.configuration.settings import new_run
from perdure.sweeps.manifest import Planned


def parser(command: str, description: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(f"perdure {command}", description=description)
    made.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="as for `perdure run`")
    made.add_argument("-m", "--multirun", action="store_true", help="a sweep over the values that commas separate")
    made.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder with your own options")
    return made


def asks_for_a_sweep(flags: argparse.Namespace) -> bool:
    """Whether the command line does. An experiment's file may also, which shows only once that is composed."""
    return flags.multirun or any(line.startswith(("sweep=", "hydra.mode=MULTIRUN")) for line in flags.overrides)


def jobs(flags: argparse.Namespace) -> tuple[list[Planned], int]:
    """The jobs, and how many there will be: of a search, only some can be named beforehand."""
    from perdure.sweeps import supervisor

    if not asks_for_a_sweep(flags):
        config = Loader(flags.config_dir).compose(quoted(flags.overrides))
        if config.hydra.mode != RunMode.MULTIRUN:
            return [Planned({}, new_run(config))], 1
    return supervisor.jobs_of(quoted(flags.overrides, in_a_sweep=True), flags.config_dir)
