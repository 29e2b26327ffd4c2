from itertools import chain
from pathlib import Path

import pytest
from sampling import IN_TURNS, RELEASE_ONLY, SAMPLED, chosen_cases


@pytest.mark.parametrize(("count", "every"), [(20, 7), (2, 2), (1, 3)])
def test_every_commit_runs_some_cases_and_every_case_has_its_turn(count, every):
    choices = [chosen_cases(range(count), every, f"commit {number}") for number in range(50)]
    assert all(1 <= len(chosen) <= count // every + 1 for chosen in choices)
    assert {case for chosen in choices for case in chosen} == set(range(count))


def test_the_listed_tests_exist():
    for test in chain(RELEASE_ONLY, SAMPLED, *IN_TURNS):
        file, name = test.split("::")
        assert f"\ndef {name}(" in (Path(__file__).parent / file).read_text(), f"tests/sampling.py lists {test}"
