"""`perdure list`"""

import argparse
from collections.abc import Sequence

from perdure.configuration import shipped

_GROUPS = (
    *("experiment", "sweep", "method", "model", "benchmark", "adapter", "head", "growth", "guard"),
    *("optimizer", "schedule", "preset", "tracker", "hydra/launcher", "hydra/sweeper"),
)


def main(arguments: Sequence[str]) -> None:
    argparse.ArgumentParser("perdure list", description="Every shipped option, one line each.").parse_args(arguments)
    blocks = [
        "\n".join(f"{f'{group}={name}':26} {summary}" for name, summary in shipped.options(group).items())
        for group in _GROUPS
    ]
    print("\n\n".join(blocks))
