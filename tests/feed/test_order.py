import itertools
from collections import Counter

import numpy as np
import pytest

from outsize.feed.order import Tour, draws, held_out, permutation, shuffled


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


@pytest.mark.parametrize("count", [1, 2, 3, 17, 8192, 8193, 70_001])
def test_a_shuffle_holds_everything_once_however_it_is_cut(count):
    whole = shuffled((1, 2), count, 0, count)
    assert np.array_equal(np.sort(whole), np.arange(count))
    cuts = itertools.pairwise([0, count // 3, count // 3, count - 1, count])
    assert np.array_equal(whole, np.concatenate([shuffled((1, 2), count, *cut) for cut in cuts]))


def test_the_order_that_snapshots_refer_to_is_fixed():
    assert shuffled((0, 0), 7, 0, 7).tolist() == [2, 4, 0, 3, 1, 6, 5]
    assert shuffled((5, 1), 10**9, 10**9 - 2, 10**9).tolist() == [924580526, 964854191]


@pytest.mark.parametrize("count", [10**9 + 7, 2**63 - 1])
def test_a_huge_shuffle_needs_no_table_and_shows_no_pattern(count):
    found = shuffled((0, 0), count, count - 20_000, count)
    assert len(np.unique(found)) == 20_000
    tenths = (found / count * 10).astype(int)
    pairs = np.bincount(tenths[:-1] * 10 + tenths[1:])
    assert np.square(pairs - 200).sum() / 200 < 150  # chi-squared, 99 degrees of freedom


def test_all_orders_of_a_few_samples_are_equally_likely():
    orders = Counter(tuple(shuffled((0, epoch), 3, 0, 3)) for epoch in range(600))
    assert list(orders.values()) == pytest.approx([100] * 6, abs=30)
