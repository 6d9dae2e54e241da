import pytest

from outsize.train.validation import best_epoch, should_stop


def last_epoch(losses):
    return next((n for n in range(1, len(losses) + 1) if should_stop(losses[:n])), None)


@pytest.mark.parametrize(
    ("losses", "last"),
    [
        pytest.param([0.99**n for n in range(30)], None, id="improving"),
        pytest.param([1, 0.9, 0.92, 0.94, 0.96], 4, id="overfitting"),
        pytest.param([1, 0.9, 0.95, 0.92, 0.89], None, id="recovering from a setback"),
        pytest.param([1, 1.006, 1.01, 1.012, 1.013, 0.9], None, id="drifting before factors grow"),
        pytest.param([1 - n * 1e-5 for n in range(30)], 13, id="flat for good"),
        pytest.param([0.0] * 30, 13, id="perfect"),
    ],
)
def test_when_training_stops(losses, last):
    assert last_epoch(losses) == last


def test_the_earliest_best_epoch_is_kept():
    assert best_epoch([3, 1, 2, 1]) == 2
