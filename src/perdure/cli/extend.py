"""`perdure extend`"""

import argparse

from perdure.storage.files import absolute


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "perdure extend", description="Add jobs to a sweep and run them. Its finished jobs are not run again."
    )
    parser.add_argument("folder", metavar="DIR", type=absolute, help="the folder of a sweep")
    parser.add_argument(
        "changes",
        metavar="KEY=A,B",
        nargs="+",
        help="the values to add, such as seed=3,4; also whatever `perdure resume` takes",
    )
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="where the sweep's own config files now are")
    parser.add_argument("--trust", action="store_true", help="import components that are not part of perdure")
    flags = parser.parse_intermixed_args(arguments)

    from perdure.sweeps.extending import extend

    extend(flags.folder, flags.changes, flags.trust, flags.config_dir)
