"""`perdure rerun`"""

import argparse
from typing import Any

from perdure.analysis.runs import sweep_jobs
from perdure.cli import _arguments
from perdure.cli.run import train
from perdure.configuration import changing
from perdure.configuration.loader import Loader, parse_overrides
from perdure.configuration.quoting import as_if_alone, literal, quoted
from perdure.configuration.stored import CHANGEABLE, from_the_start, stored_settings
from perdure.storage.files import absolute, read_versioned
from perdure.storage.folder import SWEEP_FILE, SWEEP_FORMAT, RunFolder, check_unused
from perdure.sweeps.progress import say
from perdure.system.errors import InputError


def main(arguments: list[str]) -> None:
    description = "Run the stored settings of a run or a sweep again, from the start."
    parser = _arguments.of_stored("rerun", description, "what is to differ, such as seed=1")
    parser.add_argument("--out", metavar="NEW", type=absolute, required=True, help="the folder for the new results")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder with your own options")
    flags = parser.parse_intermixed_args(arguments)
    if (flags.dir / SWEEP_FILE).exists():
        from perdure.sweeps.rerunning import rerun

        rerun(flags.dir, flags.out, flags.changes, flags.trust, flags.config_dir)
        return
    check_unused(flags.out)
    folder = RunFolder(flags.dir)
    before = stored_settings(folder, [], flags.trust)
    if "online" in before:
        raise InputError(f"{folder.path} has learned online, from a stream that it did not keep. Use `perdure adapt`.")
    if before.get("update"):
        raise InputError(f"{folder.path} is an update. To repeat it, give `perdure update` again.")
    settings = _changed(folder, before, flags) if flags.changes else before
    threads = folder.result_so_far().get("environment", {}).get("threads")
    train(from_the_start(settings) | {"out": str(flags.out)}, None, threads)


def _changed(folder: RunFolder, before: dict[str, Any], flags: argparse.Namespace) -> dict[str, Any]:
    changes, loader = quoted(flags.changes), Loader(flags.config_dir)
    overrides = parse_overrides(changes, loader)
    for override in overrides:
        if override.is_sweep_override():
            raise InputError(f"{override.input_line} has several values, and {folder.path} is one run. Give one.")
        if override.key_or_group.startswith("hydra") or override.key_or_group in ("out", "sweep"):
            raise InputError(f"{override.input_line} is no setting of the run. Leave it out; --out names the folder.")
    sweep = _sweep_file_of(folder)
    lacks_files = changing.missing_options(before, loader) or (sweep and not loader.has_option("sweep", sweep))
    if lacks_files and all(as_if_alone(override.key_or_group) in CHANGEABLE for override in overrides):
        settings = stored_settings(folder, flags.changes, flags.trust)
    else:
        before = changing.with_auto_restored(before)
        settings = changing.changed(before, changes, loader, sweep)
    old = changing.leaves(before)
    new = {k: v for k, v in changing.leaves(settings).items() if old.get(k) != v and not k.endswith("_target_")}
    if new:
        say(f"Changed: {' '.join(f'{key}={literal(value)}' for key, value in new.items())}")
    return settings


def _sweep_file_of(job: RunFolder) -> str | None:
    if job.path.name not in sweep_jobs(job.path.parent):
        return None
    lines = read_versioned(job.path.parent / SWEEP_FILE, SWEEP_FORMAT).get("overrides", ())
    return next((line.removeprefix("sweep=") for line in reversed(lines) if line.startswith("sweep=")), None)
