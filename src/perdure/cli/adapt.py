"""`perdure adapt`"""

import argparse

from perdure.reporting.text import table
from perdure.storage.files import absolute, to_json
from perdure.storage.folder import check_unused
from perdure.system.errors import InputError


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("perdure adapt", description="Go on training a run from scored examples.")
    parser.add_argument("run", metavar="RUN", type=absolute, help="a finished run, or a folder that this command wrote")
    parser.add_argument(
        "feedback", metavar="FEEDBACK", help="JSON Lines in the task's columns, with a quality; - for standard input"
    )
    parser.add_argument(
        "changes",
        metavar="KEY=VALUE",
        nargs="*",
        help="preset, method, objective, online.*, replay.*, optimizer, schedule, guard, train.batch_size, or paths",
    )
    parser.add_argument("--out", metavar="DIR", type=absolute, required=True, help="a folder that is not in use")
    parser.add_argument("--config-dir", metavar="DIR", help="a folder with your own options, such as method/mine.yaml")
    parser.add_argument("--json", action="store_true", help="print the statistics as JSON, and nothing else")
    parser.add_argument("--trust", action="store_true", help="run code that the folder names from outside perdure")
    flags = parser.parse_intermixed_args(arguments)
    feedback = None if flags.feedback == "-" else absolute(flags.feedback)
    if feedback is not None and (feedback.is_dir() or not feedback.exists()):
        raise InputError(f"{feedback} is not a file.")
    check_unused(flags.out)

    from perdure.online.feedback import FeedbackLearner

    learner = FeedbackLearner(flags.run, flags.changes, flags.trust, flags.config_dir)
    rejected = learner.follow(feedback, flags.out)
    statistics = learner.statistics()
    print(to_json(statistics).rstrip() if flags.json else f"{_table(statistics)}\nResults: {flags.out}")
    rejected.raise_if_a_label_is_lost()


def _table(statistics: dict[str, float | None]) -> str:
    rows = [
        [name.replace("_", " "), "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"]
        for name, value in statistics.items()
        if name not in ("waiting", "dropped")
    ]
    return table(rows)
