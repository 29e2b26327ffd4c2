"""What `make test` leaves for `make test-release`. This plugin acts only when pytest is given `--sample=TEXT`.

The tests in `RELEASE_ONLY` are then left out. Of a test that is marked `sampled(n)`, or listed in `SAMPLED`, every nth
case runs, and the text decides which. The Makefile gives the commit, so every case has its turn within a few commits.
"""

import random
from collections import defaultdict

import pytest

#: Whole tests, or single cases. Each stands under the quicker tests that `make test` has of the same feature.
RELEASE_ONLY = {
    # test_what_slurm_is_asked_for…, and test_lost_work.py for the job's side
    "sweeps/test_clusters.py::test_ray",
    "sweeps/test_clusters.py::test_submitit",
}
SAMPLED = {}

_LEFT_OUT = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--sample", metavar="TEXT", help="leave out the slowest tests, and cases that this text chooses")


def name_of(item):
    return item.nodeid.removeprefix("tests/")


def chosen_cases(cases, every, seed):
    """Every nth case, and at least one."""
    first = random.Random(seed).randrange(min(every, len(cases)))
    return cases[first::every]


@pytest.hookimpl(tryfirst=True)  # before `-k`, which would change what is chosen
def pytest_collection_modifyitems(config, items):
    if (sample := config.getoption("--sample")) is None:
        return
    cases_by_test, kept = defaultdict(list), set()
    for item in items:
        test = name_of(item).partition("[")[0]
        if not {test, name_of(item)} & RELEASE_ONLY:
            cases_by_test[test].append(item)
    for test, cases in cases_by_test.items():
        marker = cases[0].get_closest_marker("sampled")
        kept.update(chosen_cases(cases, SAMPLED.get(test, marker.args[0] if marker else 1), f"{sample} {test}"))
    left_out = [item for item in items if item not in kept]
    items[:] = [item for item in items if item in kept]
    config.hook.pytest_deselected(items=left_out)
    config.stash[_LEFT_OUT] = len(left_out)
    if hasattr(config, "workeroutput"):  # under xdist, only the workers collect
        config.workeroutput["left_out"] = len(left_out)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    if left_out := getattr(node, "workeroutput", {}).get("left_out"):  # a worker that crashed has no output
        node.config.stash[_LEFT_OUT] = left_out


def pytest_terminal_summary(terminalreporter, config):
    if left_out := config.stash.get(_LEFT_OUT, 0):
        terminalreporter.write_line(
            f"{left_out} tests were left for `make test-release`. "
            f"To repeat this choice: make test SAMPLE={config.getoption('--sample')}"
        )
