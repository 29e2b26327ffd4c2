"""`perdure merge`"""

import argparse

from perdure._api import merge
from perdure.storage.files import absolute
from perdure.system.errors import InputError


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("perdure merge", description="Merge LoRA adapters, without their base model.")
    parser.add_argument(
        "adapters", metavar="ADAPTER", type=absolute, nargs="+", help="a PEFT adapter, or one of a run's"
    )
    parser.add_argument(
        "--method", required=True, help="average, weighted, task_arithmetic, slerp, ties, dare, magmax or fisher"
    )
    parser.add_argument("--weights", metavar="A,B", help="one for each adapter, as in --weights=-1,0.5")
    parser.add_argument("--density", metavar="D", type=float, help="the share of entries that ties and dare keep (0.5)")
    parser.add_argument("--t", metavar="T", type=float, help="how far slerp goes from the first to the second (0.5)")
    parser.add_argument("--rank", metavar="R", type=int, help="the highest rank; unset, the sum of the inputs'")
    parser.add_argument("--seed", type=int, default=42, help="for dare")
    parser.add_argument("--out", metavar="DIR", type=absolute, required=True, help="a folder that is not in use")
    flags = parser.parse_intermixed_args(arguments)
    try:
        flags.weights = None if flags.weights is None else [float(weight) for weight in flags.weights.split(",")]
    except ValueError:
        raise InputError(f"--weights={flags.weights} must be numbers with commas between, such as 0.7,0.3.") from None

    merged = merge(**vars(flags))
    ranks, errors = merged["ranks"], merged["errors"]
    span = " to ".join(map(str, sorted({min(ranks.values()), max(ranks.values())})))
    print(f"Merged {len(ranks)} modules by {flags.method}, at rank {span}, into {flags.out}")
    if errors:
        worst = max(errors, key=lambda module: errors[module] or 0.0)
        print(f"Truncated: relative error {merged['relative_error']:.4g} (largest: {errors[worst]:.4g}, in {worst})")
