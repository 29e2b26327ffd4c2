"""`perdure extend`"""

from perdure.cli import _arguments


def main(arguments: list[str]) -> None:
    description = "Add jobs to a sweep and run them. Its finished jobs are not run again."
    changes = "the values to add, such as seed=3,4; also whatever `perdure resume` takes"
    parser = _arguments.of_stored("extend", description, changes, ("dir", "the folder of a sweep"))
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="where the sweep's own config files now are")
    flags = parser.parse_intermixed_args(arguments)

    from perdure.sweeps.extending import extend

    extend(flags.dir, flags.changes, flags.trust, flags.config_dir)
