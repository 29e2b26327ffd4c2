"""`perdure resume`"""

import argparse

from perdure.storage.files import absolute


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "perdure resume",
        description="Continue a run from its last checkpoint, or a sweep from its unfinished jobs.",
    )
    parser.add_argument("folder", metavar="DIR", type=absolute, help="the folder of a run or of a sweep")
    parser.add_argument(
        "changes",
        metavar="KEY=VALUE",
        nargs="*",
        help="where data or the model now is, trainer.devices, checkpoint.*, or for a sweep hydra.launcher.*",
    )
    parser.add_argument("--trust", action="store_true", help="import components that are not part of perdure")
    flags = parser.parse_intermixed_args(arguments)

    from perdure.cli.run import train
    from perdure.configuration.stored import stored_settings
    from perdure.storage.folder import SWEEP_FILE, RunFolder
    from perdure.sweeps import supervisor

    if (flags.folder / SWEEP_FILE).exists():
        supervisor.resume(flags.folder, flags.changes, flags.trust)
    else:
        train(stored_settings(RunFolder(flags.folder), flags.changes, flags.trust), flags.folder)
