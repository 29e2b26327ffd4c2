import pytest

from perdure.metrics.summary import summarise

UNTRAINED = [0.1, 0.2, 0.3]
MATRIX = [
    [0.8, 0.3, 0.2],
    [0.9, 0.7, 0.6],  # task 1 is at its best here, not on the diagonal
    [0.5, 0.8, 1.0],  # task 2 ends better than it was: negative forgetting
]
BY_HAND = {
    "average": (0.5 + 0.8 + 1.0) / 3,
    "learning": (0.8 + 0.7 + 1.0) / 3,
    "forgetting": (0.4 - 0.1) / 2,
    "backward_transfer": (-0.3 + 0.1) / 2,
    "forward_transfer": (0.1 + 0.3) / 2,
}


def test_a_matrix_worked_by_hand():
    assert summarise(MATRIX, UNTRAINED) == pytest.approx(BY_HAND)


def test_for_a_loss_positive_forgetting_is_still_bad():
    losses = summarise([[1 - score for score in row] for row in MATRIX], [1 - s for s in UNTRAINED], False)
    assert losses == pytest.approx(BY_HAND | {name: 1 - BY_HAND[name] for name in ("average", "learning")})


@pytest.mark.parametrize(
    ("matrix", "untrained", "known"),
    [
        ([[0.9]], [0.1], {"average": 0.9, "learning": 0.9}),
        ([[None, None], [0.8, 0.6]], [0.1, 0.1], {"average": 0.7}),
        ([[0.9, None]], [None, None], {}),
        (
            [[0.9, None], [0.7, 0.5]],
            [None, None],
            {"average": 0.6, "learning": 0.7, "forgetting": 0.2, "backward_transfer": -0.2},
        ),
    ],
    ids=["one task", "only the last row", "unfinished", "a head for each task"],
)
def test_a_metric_without_its_inputs_is_null(matrix, untrained, known):
    assert summarise(matrix, untrained) == pytest.approx(dict.fromkeys(BY_HAND) | known)
