import numpy as np
import pytest

from perdure.replay.reservoir import reservoir_sample


def stream(random, size, classes=None, rows=60):
    buffer, priorities = np.empty(0, int), random.random(rows)
    for part in np.array_split(np.r_[0:rows, 0:rows], 17):  # two epochs
        class_of = None if classes is None else classes.__getitem__
        buffer = reservoir_sample(np.r_[buffer, part], size, priorities.__getitem__, class_of)
        assert len(set(buffer)) == len(buffer) <= size
    return buffer, priorities


def test_every_row_is_as_likely_to_stay_however_early_it_came():
    random = np.random.default_rng(0)
    counts = np.bincount(np.concatenate([stream(random, 12)[0] for _ in range(1000)]))
    assert counts / 1000 == pytest.approx(np.full(60, 0.2), abs=0.045)


@pytest.mark.parametrize("seed", range(5))
def test_balanced_classes_share_it_equally_and_a_small_one_leaves_its_room(seed):
    classes = np.repeat([0, 1, 2], [40, 2, 18])
    buffer, priorities = stream(np.random.default_rng(seed), 12, classes)
    own = [sorted(np.flatnonzero(classes == c), key=priorities.__getitem__)[:5] for c in range(3)]
    assert buffer.tolist() == sorted(np.concatenate(own))
