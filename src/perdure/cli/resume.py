"""`perdure resume`"""

from perdure.cli import _arguments


def main(arguments: list[str]) -> None:
    description = "Continue a run from its last checkpoint, or a sweep from its unfinished jobs."
    changes = "where data or the model now is, trainer.devices, checkpoint.*, or for a sweep hydra.launcher.*"
    parser = _arguments.of_stored("resume", description, changes)
    flags = parser.parse_intermixed_args(arguments)

    from perdure.cli.run import train
    from perdure.configuration.stored import stored_settings
    from perdure.storage.folder import SWEEP_FILE, RunFolder
    from perdure.sweeps import supervisor

    if (flags.dir / SWEEP_FILE).exists():
        supervisor.resume(flags.dir, flags.changes, flags.trust)
    else:
        train(stored_settings(RunFolder(flags.dir), flags.changes, flags.trust), flags.dir)
