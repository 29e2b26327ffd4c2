"""`perdure run`: a Hydra app, with Hydra's own flags and override grammar."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from perdure.cli import _jobs, plan
from perdure.configuration.hydra_internals import Hydra, get_args_parser
from perdure.configuration.loader import ROOT_CONFIG, Loader, parse_overrides
from perdure.configuration.quoting import quoted
from perdure.configuration.settings import new_run
from perdure.reporting.text import describe
from perdure.storage.folder import check_unused
from perdure.system.errors import InputError


def main(arguments: list[str]) -> None:
    parser = get_args_parser()
    parser.prog = "perdure run"
    parser.add_argument("--dry-run", action="store_true", help="Only say what it would need, as `perdure plan` does")
    parser.add_argument("--json", action="store_true", help="With --dry-run, print JSON")
    flags = parser.parse_intermixed_args(arguments)
    if flags.config_path or flags.config_name or flags.experimental_rerun or flags.shell_completion:
        raise InputError("That Hydra flag does not apply here. Add your own configs with --config-dir DIR.")
    if flags.dry_run:
        plan.show(flags)
        return
    if flags.json:
        raise InputError("--json is for --dry-run. A run's own JSON is result.json, in its folder.")
    sweeping = _jobs.asks_for_a_sweep(flags)
    typed, flags.overrides = flags.overrides, quoted(flags.overrides, sweeping)
    loader = Loader(flags.config_dir)
    earlier = HydraConfig.instance().cfg
    try:
        if _only_shows(Hydra("perdure", loader), parser, flags):
            return
    finally:  # Hydra keeps the config that it shows, and a later run in this process would read ${hydra:…} from it
        HydraConfig.instance().cfg = earlier
    config = None if sweeping else loader.compose(flags.overrides)
    if config is None or config.hydra.mode == RunMode.MULTIRUN:
        from perdure.sweeps import supervisor

        supervisor.start(quoted(typed, in_a_sweep=True), flags.config_dir)
        return
    for key in (override.key_or_group for override in parse_overrides(flags.overrides)):
        if key.startswith(("hydra/launcher", "hydra.launcher", "hydra/sweeper", "hydra.sweeper")):
            raise InputError(f"{key} applies to sweeps, and this run would ignore it. Add -m, even for one job.")
    settings = new_run(config)
    if settings["out"] is not None and not _is_a_later_rank():
        check_unused(Path(settings["out"]))  # now, rather than after ten seconds of imports
    train(settings, None)


def train(settings: dict[str, Any], folder: Path | None, threads: int | None = None) -> None:
    from perdure.launch.job import Job
    from perdure.launch.start import launch

    ended = launch(Job(settings, folder, threads=threads), "fork" if sys.platform == "linux" else "spawn")
    if not _is_a_later_rank():
        print(f"{describe(ended.result)}\nResults: {ended.folder}")


def _is_a_later_rank() -> bool:
    return os.environ.get("RANK", "0") != "0"


def _only_shows(hydra: Hydra, parser: argparse.ArgumentParser, flags: argparse.Namespace) -> bool:
    if flags.help:
        hydra.app_help(ROOT_CONFIG, parser, flags)
    elif flags.hydra_help:
        hydra.hydra_help(ROOT_CONFIG, parser, flags)
    elif flags.cfg:
        hydra.show_cfg(ROOT_CONFIG, flags.overrides, flags.cfg, flags.package, flags.resolve)
    elif flags.info:
        hydra.show_info(flags.info, ROOT_CONFIG, flags.overrides)
    else:
        return False
    return True
