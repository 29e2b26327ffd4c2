"""`perdure plan`"""

import argparse

from perdure.cli import _jobs


def main(arguments: list[str]) -> None:
    parser = _jobs.parser("plan", "Say what a run or a sweep would do and need, without loading weights or training.")
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")
    show(parser.parse_intermixed_args(arguments))


def show(flags: argparse.Namespace) -> None:
    jobs, count = _jobs.jobs(flags)

    from perdure.reporting.of_plan import describe_plan
    from perdure.storage.files import to_json
    from perdure.sweeps.planning.preview import plan_jobs

    plan = plan_jobs(jobs, count)
    print(to_json(plan).rstrip() if flags.json else describe_plan(plan))
