"""`perdure list`"""

import argparse
from collections.abc import Sequence

from perdure.configuration import shipped

_FIRST = ("experiment", "sweep", "method", "model")


def main(arguments: Sequence[str]) -> None:
    argparse.ArgumentParser("perdure list", description="Every shipped option, one line each.").parse_args(arguments)
    blocks = [
        "\n".join(f"{f'{group}={name}':26} {summary}" for name, summary in shipped.options(group).items())
        for group in dict.fromkeys([*_FIRST, *shipped.groups(), "hydra/launcher", "hydra/sweeper"])
    ]
    print("\n\n".join(blocks))
