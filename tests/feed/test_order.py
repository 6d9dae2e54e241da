import numpy as np
import pytest

from outsize.feed.order import Tour, draws, held_out, permutation


def test_draws_are_splitmix64():
    assert draws((), 0, 2).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_holding_out_depends_on_seed_and_position_alone():
    whole = held_out(1, 0, 100_000, 0.1)
    pieces = [held_out(1, 0, 777, 0.1), held_out(1, 777, 100_000, 0.1)]
    assert np.array_equal(whole, np.concatenate(pieces))
    assert whole.mean() == pytest.approx(0.1, abs=0.003)
    assert (whole & held_out(2, 0, 100_000, 0.1)).mean() == pytest.approx(0.01, abs=0.001)
    assert not held_out(1, 0, 100_000, 0).any()


@pytest.mark.parametrize("count", [1, 2, 3, 4, 6, 255, 256, 1000])
def test_orders_visit_everything_once(count):
    assert sorted(permutation((5,), count)) == list(range(count))
    assert sorted(Tour((5,), count).visits(0, count)) == list(range(count))


@pytest.mark.parametrize("count", [1025, 5000, 2**20, 10**9 + 7])
def test_a_stretch_of_the_tour_covers_the_whole_range_evenly(count):
    tenths = np.bincount(np.array(Tour((0,), count).visits(20, 1020)) * 10 // count)
    assert tenths.tolist() == pytest.approx([100] * 10, abs=8)
