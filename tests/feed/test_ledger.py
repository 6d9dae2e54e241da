"""Finding the rows of a file that an earlier form of it had."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outsize.errors import StorageError
from outsize.feed.records.ledger import Ledger, compare, opening_of

SIZES = st.integers(0, 60)


def prints(seed, count, distinct=2**32):
    return np.random.default_rng(seed).integers(distinct, size=count, dtype=np.uint32)


@given(SIZES, st.integers(16, 60), SIZES, SIZES, SIZES)
def test_a_kept_run_is_found_whatever_is_around_it(lost, kept, cut, before, after):
    old = prints(0, lost + kept + cut)
    new = np.concatenate([prints(1, before), old[lost : lost + kept], prints(2, after)])
    same, edited = compare(old, new)
    assert (same.tolist(), edited.any()) == ([0] * before + [1] * kept + [0] * after, False)


@given(st.lists(st.integers(0, 200), max_size=150))
def test_rows_that_are_put_among_the_old_ones_are_new(places):
    old, added = prints(0, 200), prints(1, len(places))
    same, edited = compare(old, new := np.insert(old, np.array(places, int), added))
    assert (sorted(new[~same]), edited.any()) == (sorted(added), False)


def test_a_new_row_is_not_taken_for_its_like_that_has_left_the_window():
    old = prints(0, 200)
    assert compare(old, np.roll(old, -1))[0].sum() == 200  # Only the order differs.
    assert compare(old, np.append(np.roll(old, -1), old[0]))[0].tolist() == [1] * 199 + [0, 0]


def test_only_enough_varied_rows_make_an_opening():
    assert opening_of(prints(0, 16)) == opening_of(prints(0, 9000)) != opening_of(prints(1, 16))
    assert not any(map(opening_of, [prints(0, 1), prints(0, 15), np.sort(prints(0, 500, 4))]))


@pytest.mark.parametrize("distinct", [1, 4, 50, 5000])
@pytest.mark.parametrize("order", [np.array, np.sort])
def test_other_rows_of_few_kinds_are_new(distinct, order):
    old, new = (order(prints(seed, 5000 + seed, distinct)) for seed in (0, 1))
    assert not np.any(compare(old, new))


def test_a_damaged_ledger_is_named(tmp_path):
    (path := tmp_path / "ledger").write_text("not a database" * 20)
    with pytest.raises(StorageError, match="ledger cannot be used"):
        Ledger(path)
